"""One policy in one scenario, once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from itertools import pairwise

from drafttable.formats import Report
from drafttable_cli.bench.meters import GeneratorMeter, StepMeter, latency
from drafttable_cli.bench.record import Cell
from drafttable_cli.bench.scenarios import Phase, Scenario
from drafttable_cli.bench.schedule import Turn
from drafttable_cli.bench.steering import Tick
from drafttable_cli.bench.traffic import Exchange, Mark, Traffic
from drafttable_sidecar.loop import PERIOD_S
from drafttable_tuner.errors import EngineFailedError
from drafttable_tuner.server import Server

POLL_S = 0.02
REPORT_POLL_S = 0.25
FEWEST_STEPS = 6
"""On a slow server a steady load is measured for longer than was asked, until it has taken this many."""
TIMELINE_POINTS = 24
WITH_TIMELINE = ("jumping", "mistuned", "switch")


class Measurement:
    def __init__(self, server: Server, traffic: Traffic, has_plugin: bool, stall_s: float) -> None:
        self._server = server
        self._traffic = traffic
        self._has_plugin = has_plugin
        self._stall_s = stall_s
        self._generator = GeneratorMeter(0)
        self._steps: StepMeter | None = None
        self._read_at = 0.0
        self._timeline: list[Mark] = []
        self._timeline_step_s = 1.0

    async def run(self, turn: Turn, start: int, tick: Tick | None) -> Cell:
        scenario, traffic, began = turn.scenario, self._traffic, time.monotonic()
        if tick:
            await self._hand_over(tick)
        steering = [self._server.client.spawn(_keep_ticking(tick))] if tick else []
        try:
            await self._warm_up(scenario)
            self._generator = GeneratorMeter(traffic.chunks)
            self._steps = StepMeter(self._server.report()) if self._has_plugin else None
            marks, arrivals = await self._measure(scenario)
            generator = self._generator.generator(traffic.chunks)
            await self._wait(lambda: not self._steps or self._steps.has_steps)
            table = self._server.report().table if tick else None
        finally:
            await self._server.client.cancel(steering)
            await traffic.stop()
        origin = self._timeline[0].at
        return Cell(
            scenario=scenario.name,
            policy=turn.entrant.name,
            repeat=turn.repeat,
            start=start,
            tokens_per_second=_rounded(marks[-1].rate_since(marks[0])),
            tokens_per_chunk=round(traffic.mark.tokens / traffic.chunks, 3),
            seconds=round(time.monotonic() - began, 1),
            generator=generator,
            phases=[_rounded(b.rate_since(a)) for a, b in pairwise(marks)] if marks[2:] else None,
            timeline=[(round(mark.at - origin, 2), mark.tokens) for mark in self._timeline]
            if scenario.kind in WITH_TIMELINE
            else None,
            latency=latency(arrivals),
            steps=self._steps.steps() if self._steps else None,
            table=table,
        )

    async def _warm_up(self, scenario: Scenario) -> None:
        self._timeline = [Mark(time.monotonic(), 0)]
        self._timeline_step_s = scenario.seconds / TIMELINE_POINTS
        await self._play(scenario.warm_up)
        # Requests that all start at once also prefill at once, which is no steady state.
        first = self._traffic.exchanges[: scenario.warm_up.concurrency]
        await self._wait(lambda: all(each.tokens or each.done for each in first))

    async def _measure(self, scenario: Scenario) -> tuple[list[Mark], list[Exchange]]:
        traffic, arrivals = self._traffic, []
        if scenario.is_open_loop:
            first = Mark(time.monotonic(), traffic.mark.tokens)
            for phase in scenario.phases:
                arrivals += await self._play(phase)
            # To leave out the requests that are still open would be to leave out the slowest.
            await self._wait(lambda: all(each.done for each in arrivals))
            return [first, traffic.mark], arrivals
        marks = [traffic.mark]
        enough = traffic.chunks + FEWEST_STEPS * min(scenario.concurrency, self._server.engine.max_batch_size)
        for phase in scenario.phases:
            await self._play(phase)
            if len(scenario.phases) == 1:
                await self._wait(lambda: traffic.chunks >= enough)
            marks.append(traffic.mark)
        return marks, []

    async def _play(self, phase: Phase) -> list[Exchange]:
        traffic = self._traffic
        before, end = traffic.mark, time.monotonic() + phase.seconds
        arrivals = traffic.begin(phase)
        await self._wait(lambda: time.monotonic() >= end, may_idle=True)
        if phase.concurrency:
            # Chunks of one step come a moment apart, so a rate needs more time between its marks than that.
            await self._wait(lambda: traffic.mark.at > max(before.at, end - phase.seconds / 2))
        return arrivals

    async def _hand_over(self, tick: Tick) -> None:
        """Traffic starts only when the engine is idle and follows the new policy."""

        def follows(report: Report) -> bool:
            return is_idle(report) and (control is None or report.control_id == control.id)

        tick(time.time())
        control = self._server.run_dir.read_control()
        await self._wait(lambda: follows(self._server.report()))

    async def _wait(self, done: Callable[[], bool], may_idle: bool = False) -> None:
        began = time.monotonic()
        while not done():
            before = time.monotonic()
            await asyncio.sleep(POLL_S)
            now, mark = time.monotonic(), self._traffic.mark
            self._generator.lags_s.append(max(now - before - POLL_S, 0))
            await self._server.check()
            if self._timeline and mark.at >= self._timeline[-1].at + self._timeline_step_s:
                self._timeline.append(mark)
            if self._steps and now > self._read_at + REPORT_POLL_S:
                self._steps.take(self._server.report())
                self._read_at = now
            if not may_idle and now - max(mark.at, began) > self._stall_s:
                raise EngineFailedError("EngineStalled", f"vLLM sent no token for {self._stall_s:.0f} s")


def is_idle(report: Report) -> bool:
    return not (report.running or report.batch_size)


async def _keep_ticking(tick: Tick) -> None:
    while True:
        await asyncio.sleep(PERIOD_S)
        # On a thread, because the controller blocks on vLLM's metrics page.
        ticking = asyncio.ensure_future(asyncio.to_thread(tick, time.time()))
        try:
            await asyncio.shield(ticking)
        finally:
            await ticking  # A tick that outlived its cell would overwrite the next policy's control.


def _rounded(rate: float) -> float:
    return float(f"{rate:.5g}")
