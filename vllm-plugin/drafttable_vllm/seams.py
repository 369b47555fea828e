"""Every place where the plugin hooks into vLLM, in one list."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from drafttable.formats import Boot, Problem, Settings, release
from drafttable.rundir import RunDir
from drafttable_vllm import drafter_graphs, support
from drafttable_vllm.boot import Booter, Refused
from drafttable_vllm.link import Link


def attach(settings: Settings, run_dir: RunDir) -> None:
    """Hook all seams or none: a table put in at boot is only safe with the rest in place."""
    from vllm import __version__ as version

    try:
        if problem := support.check_version(version):
            raise Refused(problem)
        hooks = _hooks(Booter(settings, run_dir, version), Link(settings, run_dir, version), settings.boot_only)
        originals = [getattr(owner, name) for owner, name, _ in hooks]
    except (Refused, ImportError, AttributeError) as error:
        moved = Problem("UnsupportedVllm", f"vLLM {version} lacks a part that the plugin needs: {error}")
        problem = error.problem if isinstance(error, Refused) else moved
        run_dir.write_boot(Boot(settings.boot_id, problem=problem))
        raise

    if release(version) < drafter_graphs.FIXED_IN:
        drafter_graphs.protect()
    for (owner, name, hook), original in zip(hooks, originals, strict=True):
        _wrap(owner, name, original, hook)


def _hooks(booter: Booter, link: Link, boot_only: bool) -> list[tuple[type, str, Callable[..., Any]]]:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.sched.scheduler import Scheduler

    at_boot: list[tuple[type, str, Callable[..., Any]]] = [
        (EngineArgs, "from_cli_args", booter.from_cli_args),
        (EngineArgs, "create_engine_config", booter.create_engine_config),
        (EngineArgs, "create_speculative_config", booter.create_speculative_config),
        (VllmConfig, "__post_init__", booter.finish_config),
    ]
    if boot_only:
        return at_boot
    return [
        *at_boot,
        *[(future, "result", link.fetch_output) for future in _output_futures()],
        (Scheduler, "__init__", link.scheduler_init),
        (Scheduler, "update_from_output", link.update_from_output),
    ]


def _output_futures() -> list[type]:
    """What an in-process worker's output is fetched through. Without it, every output counts as on time."""
    try:
        from vllm.v1.executor.uniproc_executor import AsyncOutputFuture
    except ImportError:
        return []
    return [AsyncOutputFuture]


def _wrap(owner: type, name: str, original: Any, hook: Callable[..., Any]) -> None:
    """Replace a method by `hook(original, self or cls, ...)`."""
    function = getattr(original, "__func__", original)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(function, *args, **kwargs)

    setattr(owner, name, wrapper if function is original else classmethod(wrapper))
