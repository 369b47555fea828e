"""The control policy: a pure function from what was known and what was seen to the next table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from drafttable.costs import Costs
from drafttable.estimator import Estimate
from drafttable.formats import Control, Counts
from drafttable.graphs import longest_within
from drafttable.model import Model, TableField
from drafttable.planner import TOLERANCE, plan, sure_losses
from drafttable.table import Table

WORTH_A_CHANGE = 2 * TOLERANCE
"""Twice what a fresh table may lose, so that a table just made is not at once due for another."""
STANDARD_ERRORS = 2
CHANGES_KEPT = 10


class Adaptation(Model):
    """How fast a replica corrects its table in Adaptive mode."""

    window_steps: int = Field(
        default=500,
        ge=10,
        description="Engine steps between reviews of the table. Older evidence loses half its weight at each.",
    )
    prior_weight: int = Field(
        default=2000, ge=1, description="How many live drafts the profile's acceptance is worth at the start."
    )
    explore_every: int = Field(
        default=50,
        ge=0,
        description="One step in this many drafts the longest length, to keep every position observed. "
        "0 turns that off, and a replica at length 0 then cannot see acceptance recover.",
    )
    hysteresis: int = Field(
        default=4,
        ge=0,
        le=64,
        description="How many requests past a range's edge its length is kept; at most a quarter of the batch.",
    )


class Change(Model):
    """One correction of the live table."""

    at: float
    table: TableField
    reason: str = Field(max_length=500)


class State(Model):
    table: TableField
    estimate: Estimate
    steps: int = 0
    """Since the last review."""
    reviews: int = 0
    corrections: int = 0
    changes: list[Change] = Field(default_factory=list)


def is_outdated(table: Table, costs: Costs, *acceptances: list[float]) -> bool:
    """Whether the table clearly loses at some batch size, whichever of the acceptances is the true one."""
    losses = [costs.along(table, sure_losses(costs, acceptance)) for acceptance in acceptances]
    return bool(np.min(losses, axis=0).max() > WORTH_A_CHANGE)


@dataclass(frozen=True)
class Policy:
    costs: Costs
    adaptation: Adaptation

    def start(self, table: Table, acceptance: list[float]) -> State:
        return State(table=table, estimate=Estimate.from_prior(acceptance, self.adaptation.prior_weight))

    def advance(self, state: State, seen: Counts, now: float) -> State:
        """Take in the counts since the last call, and review the table if a window has passed."""
        estimate = state.estimate.plus(seen.accepted, seen.verified)
        state = state.replace(estimate=estimate, steps=state.steps + seen.steps)
        if state.steps < self.adaptation.window_steps:
            return state
        bounds = [estimate.rates(errors) for errors in (-STANDARD_ERRORS, 0, STANDARD_ERRORS)]
        if is_outdated(state.table, self.costs, *bounds):
            state = self._corrected(state, now)
        return state.replace(estimate=estimate.faded(), steps=0, reviews=state.reviews + 1)

    def control(self, state: State) -> Control:
        return Control(
            table=state.table,
            hysteresis=self.adaptation.hysteresis,
            explore=longest_within(self.costs.reach, self.costs.max_batch_size),
            explore_every=self.adaptation.explore_every,
        )

    def _corrected(self, state: State, now: float) -> State:
        acceptance = state.estimate.rates()
        table = plan(self.costs, acceptance)
        if table == state.table:
            return state
        goodput = self.costs.goodput(acceptance)
        gains = self.costs.along(table, goodput) / self.costs.along(state.table, goodput) - 1
        reason = (
            f"acceptance is now {', '.join(f'{rate:.2f}' for rate in acceptance[:8])}; "
            f"predicted gain up to {gains.max():.0%}, at batch size {int(gains.argmax()) + 1}"
        )
        changes = [*state.changes, Change(at=now, table=table, reason=reason)][-CHANGES_KEPT:]
        return state.replace(table=table, corrections=state.corrections + 1, changes=changes)
