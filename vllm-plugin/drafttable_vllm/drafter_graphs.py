"""Keeps a table from crashing graph capture in vLLM 0.31, and from hiding the graphs that were captured.

There every graph manager takes its widths from the table, as `length + its own width - longest length`.
For the drafter's one-token manager that is zero or negative for any length below the longest
(vllm-project/vllm#48494). That manager's width does not depend on the table, so it is not shown one.
Nor is DFlash's, which would capture every width and only ever run the widest.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from drafttable.formats import TABLE_KEY
from drafttable_vllm.log import log

FIXED_IN = (0, 35)
MODULE = "vllm.v1.worker.gpu.cudagraph_utils"
ONE_WIDTH_MANAGER = "DFlashCudaGraphManager"


def protect() -> None:
    """Patch the module when it is imported. Importing it here would load GPU code into the API server."""
    if MODULE in sys.modules:
        _patch(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _PatchOnImport())


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == MODULE else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch(module: ModuleType) -> None:
    manager = getattr(module, "CudaGraphManager", None)
    original = getattr(manager, "_init_candidates", None)
    if manager is None or original is None:
        return

    @functools.wraps(original)
    def init_candidates(self: Any, *args: Any, **kwargs: Any) -> Any:
        speculative = self.vllm_config.speculative_config
        table = getattr(speculative, TABLE_KEY, None)
        if table is None:
            return original(self, *args, **kwargs)
        is_narrow = self.decode_query_len <= self.vllm_config.num_speculative_tokens
        if not is_narrow and type(self).__name__ != ONE_WIDTH_MANAGER:
            result = original(self, *args, **kwargs)
            try:
                _offer_every_width(self)
            except Exception as error:
                log(f"some batch sizes may miss their full graphs: {error!r}")
            return result
        setattr(speculative, TABLE_KEY, None)
        try:
            return original(self, *args, **kwargs)
        finally:
            setattr(speculative, TABLE_KEY, table)

    manager._init_candidates = init_candidates


def _offer_every_width(manager: Any) -> None:
    """Let each decode step find the smallest graph of its own width, as it does with no table.

    vLLM offers a step only the graphs with the next token count, whatever their width. So 4 requests of 3 tokens
    are offered those of 16 tokens, fit none, and run without a full graph, although there is one for 6 requests.
    """
    graphs = [graph for each in manager._capture_descs.values() for graph in each if graph.uniform_token_count]
    covered: dict[tuple[int, int, int], int] = {}
    for graph in sorted(graphs, key=lambda graph: graph.num_tokens):
        width, loras = graph.uniform_token_count, graph.num_active_loras
        kind = width, loras, graph.num_ubatches
        for tokens in range(covered.get(kind, 0) + width, graph.num_tokens + 1, width):
            offered = manager._candidates[tokens, loras]
            if graph not in offered:
                offered.insert(0, graph)
        covered[kind] = graph.num_tokens
