"""Which steps to spend on finding out: trials for what a length costs, exploration for its acceptance."""

from __future__ import annotations

import math

import numpy as np

from drafttable.adaptation import Adaptation
from drafttable.costs import Grid
from drafttable.formats import TRIAL_STEPS
from drafttable.outlook import Mask, Outlook
from drafttable.table import Table

OPTIMISM = 2
"""A length is tried while it would win if it were this many standard errors better than it seems."""
WORTH_A_TRIAL = 0.008
KNOWN = 0.004
UNTIMED_STEPS = 3
UNTIMED_HOPE = 0.02
"""The lengths next to the table's are timed now and then however bad they seem, in case the prior is far off."""
TRIAL_BUDGET = 0.1
"""While it runs, a trial may be expected to cost this share of the gain that it hopes for."""
MOST_HOPE = 0.2
EXPLORATION_BUDGET = 0.0015
NEARBY = 1.25


def choose_trial(outlook: Outlook, usable: Mask, most: float) -> tuple[Table | None, int]:
    """The most promising length in doubt at the batch sizes in use, and the steps from one trial to the next."""
    columns = np.arange(len(outlook.rows))
    hope = outlook.gain + OPTIMISM * outlook.doubt
    hope = np.where(((outlook.cost_doubt > KNOWN) | ~outlook.timed) & (hope > WORTH_A_TRIAL), hope, 0)
    rank = usable.cumsum(axis=0)
    next_door = np.abs(rank - rank[outlook.rows, columns]) == 1
    hope = usable * np.maximum(hope, UNTIMED_HOPE * (next_door & (outlook.timed_steps < UNTIMED_STEPS)))
    in_doubt = hope.any(axis=0)
    if not (busy := np.flatnonzero(outlook.busy & in_doubt)).size:
        return None, 0
    nearby = (columns + 1 >= (busy[0] + 1) / NEARBY) & (columns + 1 <= (busy[-1] + 1) * NEARBY)
    rows = np.where(in_doubt & nearby, hope.argmax(axis=0), outlook.rows)
    loss = float(outlook.shares @ _step_loss(outlook, TRIAL_STEPS)[rows, columns])
    budget = TRIAL_BUDGET * float(outlook.shares @ np.minimum(hope[rows, columns], MOST_HOPE))
    share = min(most, budget / max(loss, 1e-9))
    return outlook.table_of(rows), math.ceil(TRIAL_STEPS / max(share, 1e-6))


def choose_exploration(outlook: Outlook, usable: Mask, adaptation: Adaptation) -> tuple[Table, int]:
    """The length that keeps later positions observed, and the steps from one use of it to the next."""
    rows, every = np.arange(len(outlook.lengths))[:, None], adaptation.explore_every
    longer = usable & (rows > outlook.rows)
    wanted = longer & ~outlook.too_slow
    if adaptation.trial_share:
        loss = _step_loss(outlook, 1)
        next_longer = wanted & (rows == wanted.argmax(axis=0))
        wanted = next_longer | (wanted & (loss < EXPLORATION_BUDGET * every))
    # Length 0 shows nothing about acceptance, so it is never left without a longer one, whatever the limit.
    blind = np.array(outlook.lengths)[outlook.rows] == 0
    wanted |= longer & (rows == longer.argmax(axis=0)) & blind
    chosen = np.where(wanted, rows, outlook.rows).max(axis=0)
    if adaptation.trial_share and every:
        cost = float(outlook.shares @ loss[chosen, np.arange(len(chosen))])
        every *= min(max(round(cost / EXPLORATION_BUDGET / every), 1), 10)
    return outlook.table_of(chosen), every


def _step_loss(outlook: Outlook, in_a_row: int) -> Grid:
    """The time that one step at each length wastes, in steps of the table's length.

    The step that switches is taken to cost as much as the slower of the two lengths.
    """
    relative_ms = outlook.step_ms / outlook.step_ms[outlook.rows, np.arange(len(outlook.rows))]
    return np.asarray(relative_ms * -np.expm1(np.minimum(outlook.gain, 0)) + np.abs(relative_ms - 1) / in_a_row)
