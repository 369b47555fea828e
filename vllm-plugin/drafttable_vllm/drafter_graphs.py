"""Keeps a table from crashing the drafter's graph capture in vLLM 0.31.

There every graph manager takes its widths from the table, as `length + its own width - longest length`.
For the drafter's one-token manager that is zero or negative for any length below the longest
(vllm-project/vllm#48494). That manager's width does not depend on the table, so it is not shown one.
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

FIXED_IN = (0, 35)
MODULE = "vllm.v1.worker.gpu.cudagraph_utils"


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
        if speculative is None or self.decode_query_len > self.vllm_config.num_speculative_tokens:
            return original(self, *args, **kwargs)
        table = getattr(speculative, TABLE_KEY)
        setattr(speculative, TABLE_KEY, None)
        try:
            return original(self, *args, **kwargs)
        finally:
            setattr(speculative, TABLE_KEY, table)

    manager._init_candidates = init_candidates
