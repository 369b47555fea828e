"""Acceptance, estimated from live counts with the profile as a prior that fades."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from drafttable.model import Model

BURSTINESS = 4
"""Guesses within one answer succeed and fail together, so this many count as one independent sample."""


class Estimate(Model):
    """Weighted counts by position, the prior included.

    Each position has its own denominator. Dividing by the number of drafts instead would count every
    position that a short draft never reached as a miss, and ratchet the table down.
    """

    accepted: list[float]
    verified: list[float]

    @classmethod
    def from_prior(cls, acceptance: Sequence[float], weight: float) -> Estimate:
        return cls(accepted=[weight * rate for rate in acceptance], verified=[weight] * len(acceptance))

    def plus(self, accepted: Sequence[float], verified: Sequence[float]) -> Estimate:
        def add(totals: list[float], more: Sequence[float]) -> list[float]:
            return [a + b for a, b in zip_longest(totals, more[: len(totals)], fillvalue=0)]

        return Estimate(accepted=add(self.accepted, accepted), verified=add(self.verified, verified))

    def faded(self) -> Estimate:
        """Half the weight, and the same rates. A position no longer tried keeps one sample's worth."""
        factors = [max(0.5, 1 / max(weight, 1)) for weight in self.verified]
        return Estimate(
            accepted=[count * factor for count, factor in zip(self.accepted, factors, strict=True)],
            verified=[count * factor for count, factor in zip(self.verified, factors, strict=True)],
        )

    def rates(self, errors: float = 0) -> list[float]:
        """Acceptance by position, moved by that many standard errors."""
        pairs = zip(self.accepted, self.verified, strict=True)
        moved = (_bound(min(hits / tries, 1) if tries else 0, tries, errors) for hits, tries in pairs)
        return list(accumulate(moved, min))


def _bound(rate: float, tries: float, errors: float) -> float:
    """Wilson's score bound, which stays honest at rates of 0 and 1."""
    if not errors:
        return rate
    pull = errors**2 * BURSTINESS / max(tries, 1e-9)
    width = math.copysign(math.sqrt(pull * rate * (1 - rate) + pull**2 / 4), errors)
    return min(max((rate + pull / 2 + width) / (1 + pull), 0), 1)
