"""Boots what would be served, and its two rivals, and puts each under the same closed-loop load."""

from __future__ import annotations

import itertools
import random

import numpy as np

from drafttable.adaptation import Adaptation
from drafttable.bundle import Bundle, plain_settings
from drafttable.costs import Costs
from drafttable.formats import Control, Report, Settings
from drafttable.joblog import LoadRange, Request
from drafttable.planner import losses
from drafttable.profile import Profile
from drafttable.table import Table
from drafttable.verdict import Load, Option, judge, relative_error
from drafttable_tuner.errors import EngineFailedError, TuningError
from drafttable_tuner.progress import Tracker
from drafttable_tuner.server import Launcher, Server
from drafttable_tuner.workload import Workload

MOST_LOADS = 5
FEWEST_WINDOWS = 4
MOST_WINDOWS = 16
SURE_ERROR = 0.01
MOST_S_PER_LOAD = 32
"""More windows follow while the standard error is above `SURE_ERROR`: they cost less than a wasted boot."""
WINDOW_S = 2.0
WINDOW_STEPS = 16
"""A window lasts at least that long and at least that many steps."""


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


async def verify(
    launcher: Launcher, request: Request, profile: Profile, workload: Workload, tracker: Tracker
) -> Profile:
    """The profile with its verdict. With verification off, the serving configuration is still booted."""
    bundle = Bundle.build(profile=profile, speculative=request.speculative, adaptation=Adaptation(), port=request.port)
    assert bundle.table  # Only a bundle with no profile can lack one.
    loads = concurrencies(bundle.table, profile.batch_sizes[-1], request.load_range)
    fixed_length = best_fixed_length(profile, loads[0], loads[-1])
    options: dict[Option, Settings] = {"Table": bundle.plugin}
    if request.verify:
        options["Fixed"] = plain_settings(bundle.plugin, fixed_length)
        options["NoSpeculation"] = plain_settings(bundle.plugin, 0)

    boots = list(profile.boots or [])
    measured: dict[int, dict[Option, list[float]]] = {load: {} for load in loads}
    for option, settings in options.items():
        tracker.begin("Booting")
        try:
            async with launcher.boot(settings, option) as server:
                boots.append(server.cost)
                if not request.verify:
                    await server.run(server.client.complete(workload.prompts[0], workload.sampling, 8, "once"))
                    break
                tracker.begin("Verifying")
                await server.apply(Control(bundle.table, hysteresis=Adaptation().hysteresis))
                for done, load in enumerate(loads, 1):
                    measured[load][option] = await _throughput(server, workload, load)
                    tracker.update(done / len(loads))
        except EngineFailedError as error:
            what = "the serving configuration" if option == "Table" else f"the {option} baseline"
            raise TuningError(error.reason, f"with {what}, {error}") from None

    results = [Load(concurrency=load, tokens_per_second=each) for load, each in measured.items() if each]
    return profile.replace(boots=boots, verdict=judge(results, fixed_length) if results else None)


async def _throughput(server: Server, workload: Workload, concurrency: int) -> list[float]:
    """Tokens per second in each window, counted inside the engine."""
    numbers, shorten = itertools.count(), random.Random(0)

    async def keep_asking() -> None:
        share = shorten.random()  # The first answers are cut at random, so that requests do not end in waves.
        for number in numbers:
            prompt = workload.prompts[number % len(workload.prompts)]
            limit = max(1, round(share * workload.answer_tokens(prompt)))
            # A fresh salt, because a repeated prompt would otherwise skip its prefill.
            await server.client.complete(prompt, workload.sampling, limit, f"load-{concurrency}-{number}")
            share = 1

    async def window(start: Report) -> Report:
        return await server.wait(
            lambda report: (
                report.stepped_at >= start.stepped_at + WINDOW_S
                and report.counts.steps >= start.counts.steps + WINDOW_STEPS
            )
        )

    idle = server.report()
    workers = [server.client.spawn(keep_asking()) for _ in range(concurrency)]
    before = await server.wait(lambda report: report.counts.tokens > idle.counts.tokens)
    first = await window(before)
    # Long prompts take many steps to fill the batch, and those steps are not the steady state.
    while 1.05 * before.batch_size < first.batch_size < 0.9 * concurrency:
        before, first = first, await window(first)
    start = first
    rates: list[float] = []
    while not is_enough(rates, start.stepped_at - first.stepped_at):
        end = await window(start)
        rates.append(round(max(end.counts.tokens - start.counts.tokens, 1) / (end.stepped_at - start.stepped_at), 2))
        start = end
    await server.client.cancel(workers)
    await server.wait(lambda report: report.batch_size == 0)
    return rates


def is_enough(rates: list[float], seconds: float) -> bool:
    if len(rates) < FEWEST_WINDOWS:
        return False
    return len(rates) >= MOST_WINDOWS or seconds >= MOST_S_PER_LOAD or relative_error(rates) <= SURE_ERROR
