"""A server's throughput under closed-loop load, counted inside the engine."""

from __future__ import annotations

import itertools
import random
from typing import NamedTuple

from drafttable.formats import Report
from drafttable.verdict import relative_error
from drafttable_tuner.server import Server
from drafttable_tuner.workload import Workload

FEWEST_WINDOWS = 4
MOST_WINDOWS = 16
SURE_ERROR = 0.01
MOST_S_PER_LOAD = 32
"""More windows follow while the standard error is above `SURE_ERROR`: they cost less than a wasted boot."""
WINDOW_S = 2.0
WINDOW_STEPS = 16
"""A window lasts at least that long and at least that many steps."""


class Throughput(NamedTuple):
    rates: list[float]
    """Tokens per second in each window."""
    oversize_share: float
    """Of the steps, those with more tokens than any graph holds."""


async def measure(server: Server, workload: Workload, concurrency: int) -> Throughput:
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
    counts = start.counts.since(first.counts)
    return Throughput(rates, counts.oversize / counts.steps)


def is_enough(rates: list[float], seconds: float) -> bool:
    if len(rates) < FEWEST_WINDOWS:
        return False
    return len(rates) >= MOST_WINDOWS or seconds >= MOST_S_PER_LOAD or relative_error(rates) <= SURE_ERROR
