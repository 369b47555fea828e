"""The product's targets and the benchmark's checks on itself, as ratios within one run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from drafttable_cli.bench import lineup
from drafttable_cli.bench.compare import Ratio, Results
from drafttable_cli.bench.lineup import OURS, OURS_COLD, RIVALS, TUNED
from drafttable_cli.bench.record import Record

Outcome = Literal["met", "missed", "tie", "reported", "one repeat", "not measured"]

OF_BEST_FIXED = 0.98
OF_TUNED_START = 0.98
OF_NO_PLUGIN = 0.995
BUSY_CPU_SHARE = 0.8
LATE_MS = 20


@dataclass(frozen=True)
class Finding:
    name: str
    goal: str
    outcome: Outcome
    """"tie": the spread is too wide to say."""
    ratios: list[Ratio] = field(default_factory=list)
    """The one that decides comes first."""


def targets(record: Record) -> list[Finding]:
    results = Results(record)
    loads, every = results.loads, list(results.cells)
    rivals = [each for each in results.policies if each in RIVALS]

    def to_best_fixed(policy: str) -> list[Ratio | None]:
        return [results.ratio(load, policy, results.best_fixed(load)) for load in loads]

    return [
        _at_least(f"the best fixed length at each load{_lengths_not_run(record)}", OF_BEST_FIXED, to_best_fixed(OURS)),
        _at_least("the same, with no profile", OF_BEST_FIXED, to_best_fixed(OURS_COLD)),
        _never_behind("each rival", [ratio for rival in rivals for ratio in results.ratios(every, OURS, rival)]),
        _at_least("each rival's worst case", 1, [_worst_cases(results, rival) for rival in rivals]),
        _reported("the documented table at the highest load", results.ratios(loads[-1:], OURS, lineup.DOCUMENTED)),
        _at_least(
            f"its tuned start, {record.setup.recover_seconds:g} s after a mistuned one",
            OF_TUNED_START,
            [results.ratio("mistuned", OURS, lineup.OURS_SETTLED)],
        ),
        _at_least("the same table with no plugin", OF_NO_PLUGIN, results.ratios(loads, OURS, lineup.TUNED_PLAIN)),
    ]


def checks(record: Record) -> list[Finding]:
    results = Results(record)
    plain = [each for each in results.policies if each.endswith("-plain")]
    emulated = [ratio for each in plain for ratio in results.ratios(results.loads, each.removesuffix("-plain"), each)]
    emulated.sort(key=lambda ratio: (ratio.side_of() == "tie", -abs(ratio.value - 1)))
    every = list(results.cells)
    return [
        Finding("emulated against booted plain", "a tie", _verdict(emulated, "above", "below"), emulated),
        _reported("larger graphs for steps that prefill", results.ratios(every, lineup.LARGE_GRAPHS, TUNED), -1),
        _reported("our table added to adaptive verification", results.ratios(every, lineup.ADAPTIVE_TUNED, "adaptive")),
    ]


def generator_was_limit(record: Record) -> list[str]:
    """The scenarios in which the load generator was too busy, or too late, to be trusted."""
    strained = (
        cell for cell in record.cells if cell.generator.cpu_share > BUSY_CPU_SHARE or cell.generator.lag_ms > LATE_MS
    )
    return sorted({cell.scenario for cell in strained})


def _lengths_not_run(record: Record) -> str:
    """The best of a few lengths must not pass for the best of all."""
    if not (record.profile and record.engine):
        return ""
    results = Results(record)
    every = lineup.entrants(record.setup.replace(policies=["fixed"]), record.profile, record.engine)
    missing = [each.name for each in every if not all(results.scores(load, each.name) for load in results.loads)]
    return f" ({', '.join(missing)} not run)" if missing else ""


def _at_least(name: str, mark: float, given: Iterable[Ratio | None]) -> Finding:
    ratios = sorted(
        filter(None, given), key=lambda each: (["below", "tie", "above"].index(each.side_of(mark)), each.value)
    )
    outcomes: dict[str, Outcome] = {"below": "missed", "tie": "tie", "above": "met"}
    outcome = outcomes[ratios[0].side_of(mark)] if ratios else "not measured"
    if outcome == "tie" and ratios[0].spread is None:
        outcome = "one repeat"
    return Finding(name, f"at least {100 * mark:g}%", outcome, ratios)


def _never_behind(name: str, given: Iterable[Ratio | None]) -> Finding:
    ratios = sorted(filter(None, given), key=lambda each: (each.side_of() != "below", each.value))
    return Finding(name, "never behind", _verdict(ratios, "below"), ratios)


def _verdict(ratios: list[Ratio], *bad_sides: str) -> Outcome:
    if not ratios:
        return "not measured"
    if any(each.side_of() in bad_sides for each in ratios):
        return "missed"
    return "one repeat" if any(each.spread is None for each in ratios) else "met"


def _reported(name: str, ratios: list[Ratio], order: int = 1) -> Finding:
    ratios = sorted(ratios, key=lambda each: order * each.value)
    return Finding(name, "", "reported" if ratios else "not measured", ratios)


def _worst_cases(results: Results, rival: str) -> Ratio | None:
    """Our lowest share of the best policy, over the rival's, in the scenarios that both ran."""
    shared = [scenario for scenario, by_policy in results.cells.items() if {OURS, rival} <= by_policy.keys()]
    if not shared:
        return None

    def worst(policy: str) -> Ratio:
        shares = (results.ratio(each, policy, results.best(each, results.policies)) for each in shared)
        return min(filter(None, shares), key=lambda ratio: ratio.value)

    ours, theirs = worst(OURS), worst(rival)
    spread = None if ours.spread is None or theirs.spread is None else max(ours.spread, theirs.spread)
    return Ratio(ours.scenario, OURS, rival, ours.value / theirs.value, spread)
