"""Chooses which batch sizes to visit, so that measurements go where they decide something. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from drafttable.costs import Costs
from drafttable.planner import TOLERANCE, losses
from drafttable.profile import Profile
from drafttable_tuner.cells import Visit, summarize
from drafttable_tuner.errors import TuningError

BUDGET_S = 55
"""Engine time after which no refinement starts. The first two passes are made whatever they take."""
OVERTIME = 1.6
"""Cells that never measured the same twice may take this many budgets: without them there is no profile."""
MOST_VISITS = 110
MOST_VISITS_EACH = 8
JUMP = 0.15
"""A winner's step time rising this much more between two batch sizes than elsewhere hides a cliff."""
NOISY_SPREAD = 0.08
FLAT = 0.02


def coarse_grid(top: int) -> list[int]:
    """Doubling to 32, then even steps. Graphs and kernels change at multiples of 8, so those are the steps."""
    step = 32 if top <= 256 else 8 * -(-top // 64)
    return sorted({size for size in (1, 2, 4, 8, 16, 32, 48, *range(step, top, step), top) if size <= top})


class Survey:
    def __init__(self, top: int, acceptance: Sequence[float]) -> None:
        self.top = top
        self._acceptance = list(acceptance)
        self._visits: dict[int, list[Visit]] = {}
        self.spent = 0
        self._seconds = 0.0
        self._price: dict[int, float] = {}

    def record(self, size: int, visit: Visit, seconds: float) -> None:
        self._visits.setdefault(size, []).append(visit)
        self.spent += 1
        self._seconds += seconds
        self._price[size] = seconds

    @property
    def done(self) -> float:
        passes = self.spent / (2 * len(coarse_grid(self.top)))
        return min(passes, max(self._seconds / BUDGET_S, self.spent / MOST_VISITS))

    def lower_top(self, top: int) -> None:
        self.top = top
        self._visits = {size: visits for size, visits in self._visits.items() if size <= top}

    def profile(self) -> Profile:
        return summarize(self._visits, self._acceptance)

    def next_round(self) -> list[int]:
        """The batch sizes to visit next, largest first. None when the table is settled."""
        grid = coarse_grid(self.top)
        for visits in (1, 2):
            if due := [size for size in grid if len(self._visits.get(size, [])) < visits]:
                return due[::-1]
        profile = self.profile()
        costs = Costs.of(profile)
        stakes = self._repeats(profile, costs) | self._gaps(profile, costs)
        chosen, seconds = [], self._seconds
        for size in sorted(stakes, key=stakes.__getitem__, reverse=True)[: max(0, min(8, MOST_VISITS - self.spent))]:
            price = self._price[min(self._price, key=lambda known: abs(known - size))]
            if seconds + price <= BUDGET_S * (OVERTIME if stakes[size] == 1 else 1):
                chosen.append(size)
                seconds += price
        return sorted(chosen, reverse=True)

    def _repeats(self, profile: Profile, costs: Costs) -> dict[int, float]:
        """Measured batch sizes where the winner is in doubt, each with the loss at stake."""
        assert profile.repeats is not None
        loss, stakes = losses(costs, self._acceptance), {}
        for index, size in enumerate(profile.batch_sizes):
            if len(self._visits[size]) >= MOST_VISITS_EACH:
                continue
            behind, spread = loss[:, size - 1], costs.spread[:, size - 1]
            winner = behind.argmin()
            error = np.delete(np.hypot(spread, spread[winner]), winner)
            # How far a rival could really be ahead, or behind without our knowing it for sure.
            rivals = np.delete(behind, winner)
            doubt = np.minimum(2.5 * error - np.abs(rivals - TOLERANCE / 2), 2 * error).max(initial=0)
            if any(profile.repeats[length][index] < 2 for length in profile.lengths):
                # An unconfirmed cell may be an outlier that hides the winner.
                stakes[size] = 1.0 if len(self._visits[size]) < 5 else 0.0
            elif doubt > TOLERANCE / 2:
                stakes[size] = float(doubt)
        return {size: stake for size, stake in stakes.items() if stake}

    def _gaps(self, profile: Profile, costs: Costs) -> dict[int, float]:
        """Midpoints of the gaps that hold an edge or a cliff, each with the loss at stake."""
        loss, stakes = losses(costs, self._acceptance), {}
        for low, high in pairwise(profile.batch_sizes):
            if high - low < 2:
                continue
            left, right = loss[:, low - 1], loss[:, high - 1]
            # If the edge is not where a straight line puts it, this is the most that can be lost.
            stake = max(left[right.argmin()], right[left.argmin()])
            # Step time only grows, so the worst case is the winner rising at once and a rival only at the end.
            winner = int(left.argmin())
            rise = np.log(costs.step_ms[:, high - 1] / costs.step_ms[:, low - 1])
            hidden = rise[winner] - rise.min() - np.delete(left, winner).min(initial=1)
            stake = max(stake, hidden / 3, rise[winner] - JUMP - np.log(high / low))
            if stake > 1.5 * TOLERANCE:
                stakes[_between(low, high)] = float(stake)
        return stakes


def _between(low: int, high: int) -> int:
    """The roundest batch size in the gap. Cliffs sit just past round ones, so next comes one past `low`."""
    if high - low > 8:
        return min(max(8 * round((low + high) / 16), low + 1), high - 1)
    return (low + high) // 2


def check(profile: Profile) -> None:
    """Refuse a profile that cannot be right."""
    assert profile.spread is not None
    assert profile.repeats is not None
    top, lengths = profile.batch_sizes[-1], profile.lengths
    at_top = [profile.step_ms[length][-1] for length in lengths]
    longest = profile.step_ms[lengths[-1]]
    # A few hundred tokens more in a step take measurably longer on any device.
    if top * (lengths[-1] - lengths[0]) >= 256 and max(at_top) < (1 + FLAT) * min(at_top):
        raise TuningError(
            "InvalidProfile",
            f"the profile is flat: at batch size {top}, every length takes {min(at_top):.1f} ms a step. The "
            "engine is not following the lengths, or something other than the model sets its pace",
        )
    if top >= 64 and longest[-1] < (1 + FLAT) * longest[0]:
        raise TuningError(
            "InvalidProfile",
            f"the profile is flat: a step takes {longest[0]:.1f} ms at batch size 1 and {longest[-1]:.1f} ms "
            f"at {top}. Something other than the model sets the engine's pace",
        )
    spread = float(np.median(list(profile.spread.values())))
    unconfirmed = float(np.mean(np.array(list(profile.repeats.values())) < 2))
    if spread > NOISY_SPREAD or unconfirmed > 1 / 3:
        raise TuningError(
            "InvalidProfile",
            f"the profile is too noisy: a typical cell is uncertain by {spread:.0%}, and {unconfirmed:.0%} of "
            "the cells never measured the same twice. Tune on a device and host that nothing else is using",
        )
