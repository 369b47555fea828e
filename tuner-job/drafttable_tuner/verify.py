"""Boots what would be served, and its two rivals, and puts each under the same closed-loop load."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from drafttable.adaptation import Adaptation
from drafttable.bundle import Bundle, plain_settings
from drafttable.costs import Costs
from drafttable.formats import Boot, Control, Engine, Settings
from drafttable.joblog import LoadRange, Request
from drafttable.planner import losses
from drafttable.profile import LARGER_GRAPHS, BootCost, Profile
from drafttable.table import Table
from drafttable.verdict import OPTIONS, Load, judge
from drafttable_tuner import larger_graphs, throughput
from drafttable_tuner.errors import EngineFailedError, TuningError
from drafttable_tuner.progress import Tracker
from drafttable_tuner.server import Launcher
from drafttable_tuner.throughput import Throughput
from drafttable_tuner.workload import Workload

MOST_LOADS = 5


def concurrencies(table: Table, top: int, wanted: LoadRange) -> list[int]:
    """Both ends of the load range, and loads just past the table's edges, where the batch crosses them."""
    high = min(wanted.max or top, top)
    low = min(wanted.min, high)
    edges = [each.first for each in table.ranges if low < each.first < high]
    room = MOST_LOADS - 2
    if len(edges) > room:
        edges = [edges[round(index)] for index in np.linspace(0, len(edges) - 1, room)]
    return sorted({low, high, *(edges or [round((low * high) ** 0.5)])})


def best_fixed_length(profile: Profile, low: int, high: int) -> int:
    """The plain length that the profile says loses least, at its worst, over these batch sizes."""
    costs = Costs.of(profile)
    worst = losses(costs, profile.acceptance)[:, low - 1 : high].max(axis=1)
    return min((loss, length) for loss, length in zip(worst.tolist(), costs.lengths, strict=True) if length)[1]


@dataclass(frozen=True)
class _Run:
    boot: Boot
    engine: Engine
    by_load: dict[int, Throughput]


@dataclass
class _Runner:
    launcher: Launcher
    workload: Workload
    tracker: Tracker
    table: Table
    loads: list[int]
    """With none, a boot only has to answer one request."""
    boots: list[BootCost] = field(default_factory=list)

    async def run(self, purpose: str, settings: Settings) -> _Run:
        self.tracker.begin("Booting")
        by_load, workload = {}, self.workload
        async with self.launcher.boot(settings, purpose) as server:
            self.boots.append(server.cost)
            if self.loads:
                self.tracker.begin("Verifying")
                await server.apply(Control(self.table, hysteresis=Adaptation().hysteresis))
            else:
                await server.run(server.client.complete(workload.prompts[0], workload.sampling, 8, "once"))
            for done, load in enumerate(self.loads, 1):
                by_load[load] = await throughput.measure(server, workload, load)
                self.tracker.update(done / len(self.loads))
            return _Run(server.boot, server.engine, by_load)

    async def must_run(self, option: str, settings: Settings) -> _Run:
        try:
            return await self.run(option, settings)
        except EngineFailedError as error:
            what = "the serving configuration" if option == "Table" else f"the {option} baseline"
            raise TuningError(error.reason, f"with {what}, {error}") from None


async def verify(
    launcher: Launcher, request: Request, profile: Profile, workload: Workload, tracker: Tracker
) -> Profile:
    """The profile with its verdict. With verification off, the serving configuration is still booted."""
    bundle = Bundle.build(profile=profile, speculative=request.speculative, adaptation=Adaptation(), port=request.port)
    assert bundle.table  # Only a bundle with no profile can lack one.
    loads = concurrencies(bundle.table, profile.batch_sizes[-1], request.load_range) if request.verify else []
    runner = _Runner(launcher, workload, tracker, bundle.table, loads, list(profile.boots or []))
    served = await runner.must_run("Table", bundle.plugin)
    if not loads:
        return profile.replace(boots=runner.boots, verdict=None)

    if larger_graphs.may_pay(served.boot, served.engine, served.by_load, workload.mean_tokens):
        profile, served = await _try_larger_graphs(runner, bundle.plugin, profile, served)
    settings = replace(bundle.plugin, mixed_graph_tokens=profile.mixed_graph_tokens)
    fixed_length = best_fixed_length(profile, loads[0], loads[-1])
    fixed = await runner.must_run("Fixed", plain_settings(settings, fixed_length))
    plain = await runner.must_run("NoSpeculation", plain_settings(settings, 0))

    runs = dict(zip(OPTIONS, (served, fixed, plain), strict=True))
    results = [
        Load(concurrency=load, tokens_per_second={option: run.by_load[load].rates for option, run in runs.items()})
        for load in loads
    ]
    return profile.replace(boots=runner.boots, verdict=judge(results, fixed_length))


async def _try_larger_graphs(
    runner: _Runner, settings: Settings, profile: Profile, usual: _Run
) -> tuple[Profile, _Run]:
    """The profile with the outcome, and the run of the configuration to serve."""
    runner.tracker.expect("Booting", "Verifying")
    try:
        larger = await runner.run(LARGER_GRAPHS, replace(settings, mixed_graph_tokens=larger_graphs.TOKENS))
    except EngineFailedError as error:
        return profile.replace(notes=[*profile.notes, larger_graphs.failure_note(error)]), usual
    pays, note = larger_graphs.compare(usual.by_load, larger.by_load)
    profile = profile.replace(notes=[*profile.notes, note])
    if not pays:
        return profile, usual
    return profile.replace(mixed_graph_tokens=larger_graphs.TOKENS, compilation=larger.boot.compilation), larger
