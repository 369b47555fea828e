"""Answers the scheduler's question, once a step: how many tokens to draft at this batch size?"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from drafttable.formats import Control, Engine
from drafttable.graphs import within_reach
from drafttable.table import Table


class Lookup:
    """Stands in for the scheduler's list. Everything that can be is worked out here, off the step path.

    vLLM checks nothing about the answers, so this does: each is a length that has a graph.
    """

    def __init__(self, control: Control, engine: Engine, previous: Lookup | None = None) -> None:
        reach, top = engine.reach, engine.max_batch_size

        def dense(table: Table) -> list[int]:
            lengths = within_reach(table, reach, top).lengths(top)
            return [lengths[0], *lengths]

        self._top = top
        self._lengths = dense(control.table)
        self._explore = dense(control.explore) if control.explore and control.explore_every > 0 else None
        self._explore_every = control.explore_every
        self._cycle = [length for length in control.cycle if length in reach]
        self._keep = [self._near(size, control.hysteresis, reach) for size in range(top + 1)]
        self._current = -1
        # Shared, so that a cycle which is set again goes on from where it is, and makes no new transition.
        same_cycle = previous is not None and previous._cycle == self._cycle
        self._calls: Iterator[int] = previous._calls if previous and same_cycle else itertools.count()
        self.table = Table.from_lengths(self._lengths[1:])

    def _near(self, size: int, hysteresis: int, reach: dict[int, int]) -> frozenset[int]:
        # At a batch of 3, a margin of 4 would hold the wrong length for ever.
        margin = max(0, min(hysteresis, size // 4))
        nearby = set(self._lengths[size - margin : size + margin + 1])
        return frozenset(length for length in nearby if size <= reach[length])

    def __len__(self) -> int:
        return self._top + 1

    def __getitem__(self, batch_size: int) -> int:
        size = min(batch_size, self._top)
        calls = next(self._calls)
        if self._cycle:
            return self._cycle[calls % len(self._cycle)]
        if self._explore and (calls + 1) % self._explore_every == 0:
            return self._explore[size]
        if self._current not in self._keep[size]:
            self._current = self._lengths[size]
        return self._current
