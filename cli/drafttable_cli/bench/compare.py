"""Ratios between policies, each with the spread that says whether it means anything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from drafttable.verdict import TIE
from drafttable_cli.bench.lineup import NAMES, fixed_length
from drafttable_cli.bench.record import KINDS, Cell, Record

Side = Literal["above", "below", "tie"]


@dataclass(frozen=True)
class Ratio:
    scenario: str
    policy: str
    against: str
    value: float
    spread: float | None
    """The widest of the two policies' spreads and the scenario's median one. None with a single repeat."""

    def side_of(self, mark: float = 1) -> Side:
        if self.spread is None or abs(self.value - mark) <= self.spread:
            return "tie"
        return "above" if self.value > mark else "below"


def spread(values: Sequence[float]) -> float | None:
    """From the lowest repeat to the highest, as a share of their mean."""
    return (max(values) - min(values)) / fmean(values) if len(values) > 1 else None


def score(cell: Cell) -> float:
    """Higher is better. When requests arrive on their own, throughput is given and only latency can differ."""
    return 1000 / cell.latency.request_ms.mean if cell.latency else cell.tokens_per_second


def load_of(scenario: str) -> int | None:
    return int(scenario.removeprefix("load-")) if scenario.startswith("load-") else None


class Results:
    def __init__(self, record: Record) -> None:
        cells: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
        for cell in sorted(record.cells, key=lambda cell: (_place(cell.scenario), _rank(cell.policy), cell.repeat)):
            cells[cell.scenario][cell.policy].append(cell)
        self.cells = {scenario: dict(by_policy) for scenario, by_policy in cells.items()}
        """By scenario and policy, both in the order in which they are shown."""
        self.loads = [scenario for scenario in self.cells if load_of(scenario)]
        self.policies = sorted({cell.policy for cell in record.cells}, key=_rank)

    def scores(self, scenario: str, policy: str) -> list[float]:
        return [score(cell) for cell in self.cells.get(scenario, {}).get(policy, [])]

    def best(self, scenario: str, among: Iterable[str]) -> str | None:
        means = {policy: fmean(scores) for policy in among if (scores := self.scores(scenario, policy))}
        return max(means, key=means.__getitem__, default=None)

    def best_fixed(self, scenario: str) -> str | None:
        return self.best(scenario, (policy for policy in self.policies if fixed_length(policy) is not None))

    def ratio(self, scenario: str, policy: str, against: str | None) -> Ratio | None:
        if not (against and (ours := self.scores(scenario, policy)) and (theirs := self.scores(scenario, against))):
            return None
        value, spreads = fmean(ours) / fmean(theirs), [spread(ours), spread(theirs)]
        if None in spreads:
            return Ratio(scenario, policy, against, value, None)
        starts = [{cell.start for cell in self.cells[scenario][each]} for each in (policy, against)]
        # Repeats on one boot cannot show how much two boots differ.
        unseen = TIE if starts[0].isdisjoint(starts[1]) and min(map(len, starts)) == 1 else 0
        # A few repeats can agree by luck. Those of all the other policies cannot.
        every = (spread(self.scores(scenario, each)) for each in self.cells[scenario])
        usual = median(each for each in every if each is not None)
        return Ratio(scenario, policy, against, value, max([unseen, usual, *filter(None, spreads)]))

    def ratios(self, scenarios: Iterable[str], policy: str, against: str) -> list[Ratio]:
        return [ratio for scenario in scenarios if (ratio := self.ratio(scenario, policy, against))]


def _place(scenario: str) -> tuple[int, int]:
    return KINDS.index(scenario) if scenario in KINDS else 0, load_of(scenario) or 0


def _rank(policy: str) -> tuple[int, str]:
    """Ours, the fixed lengths, the rivals, and last the checks."""
    if policy.startswith("drafttable"):
        return 0, policy
    if fixed_length(policy) is not None:
        return 3, f"{fixed_length(policy):02}"
    return (2 * NAMES.index(policy) - 2 if policy in NAMES else 2 * len(NAMES)), policy
