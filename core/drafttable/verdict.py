"""Is a table the right tool? Decided from throughput measured under load, not from the profile."""

from __future__ import annotations

import math
import statistics
from typing import Annotated, Literal, get_args

from pydantic import Field, field_validator

from drafttable.model import Model

Option = Literal["Table", "Fixed", "NoSpeculation"]
Outcome = Literal["Table", "Fixed", "NoSpeculation", "Inconclusive"]
OPTIONS: tuple[Option, ...] = get_args(Option)

TIE = 0.01
"""Two boots of one configuration differ by this much, which no repeat within a boot can show."""
WIDEST_TIE = 0.05
"""If noise could hide more than this between two options, they are not tied, just unknown."""

Windows = Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=2)]


def relative_error(windows: list[float]) -> float:
    """The standard error, as a share of the mean."""
    return statistics.stdev(windows) / math.sqrt(len(windows)) / statistics.fmean(windows)


class Load(Model):
    """Tokens per second with this many requests always open, in each of several windows."""

    concurrency: int
    tokens_per_second: dict[Option, Windows]

    @field_validator("tokens_per_second")
    @classmethod
    def _has_all(cls, measured: dict[Option, list[float]]) -> dict[Option, list[float]]:
        if len(measured) != len(OPTIONS):
            raise ValueError(f"needs each of {', '.join(OPTIONS)}")
        return measured

    def mean(self, option: Option) -> float:
        return statistics.fmean(self.tokens_per_second[option])

    def error(self, option: Option) -> float:
        return relative_error(self.tokens_per_second[option])

    def loss(self, option: Option, errors: float = 0) -> float:
        """The share lost to the best other option, with their gap moved by that many standard errors."""
        gaps = (
            1 - self.mean(option) / self.mean(rival) + errors * math.hypot(self.error(option), self.error(rival))
            for rival in OPTIONS
            if rival != option
        )
        return max(0, *gaps)


class Verdict(Model):
    outcome: Outcome
    message: str = Field(max_length=1000)
    fixed_length: int = Field(ge=1)
    """The plain length that the table was compared with."""
    loads: list[Load] = Field(min_length=1, max_length=32)

    def name(self, option: Option) -> str:
        return _name(option, self.fixed_length)


def judge(loads: list[Load], fixed_length: int) -> Verdict:
    """The winner has the smallest worst-case loss. A tie goes to the table, which can still adapt."""

    def worst(option: Option, errors: float = 0) -> float:
        return max(load.loss(option, errors) for load in loads)

    winner = min(OPTIONS, key=lambda option: worst(option) - TIE * (option == "Table"))
    losses = "; ".join(f"{_name(option, fixed_length)} {worst(option):.1%}" for option in OPTIONS)
    rival = min((option for option in OPTIONS if option != winner), key=lambda option: worst(option, -2))
    # How much worse than its nearest rival the winner could be, if the noise all fell in its favour.
    doubt = worst(winner, 2) - worst(rival, -2)

    outcome: Outcome = "Inconclusive" if doubt > WIDEST_TIE else winner
    summary = {
        "Table": "The table wins.",
        "Fixed": f"Fixed length {fixed_length} wins: merely having a table costs throughput here, so "
        "adaptation is paused.",
        "NoSpeculation": "No speculation wins, so it is turned off and adaptation is paused.",
        "Inconclusive": f"Throughput was too noisy to tell {_name(winner, fixed_length)} from "
        f"{_name(rival, fixed_length)} (up to {doubt:.0%} could hide in the noise), so nothing is changed. "
        "Tune again on a quieter machine, or turn verification off.",
    }[outcome]
    message = f"{summary} Worst measured loss against the best option: {losses}."
    return Verdict(outcome=outcome, message=message, fixed_length=fixed_length, loads=loads)


def _name(option: Option, fixed_length: int) -> str:
    return {"Table": "the table", "Fixed": f"fixed {fixed_length}", "NoSpeculation": "no speculation"}[option]
