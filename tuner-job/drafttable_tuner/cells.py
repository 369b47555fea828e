"""From repeated, noisy visits to one step time and one spread per cell.

Two kinds of noise are taken out. A visit may be slow as a whole, which says nothing about which length is
better. And single cells come out far too high, never too low.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drafttable.profile import Profile

Visit = Mapping[int, float]
"""Step time in ms by length, all measured in turns on one held batch."""

AGREE = 0.06
"""Visits further apart than this, or than four times the usual scatter, do not measure the same thing."""
POOLED_VISITS = 4
"""A cell has few visits, so its scatter leans on that of all cells, as if on this many of its own."""


@dataclass(frozen=True)
class _Column:
    log_ms: NDArray[np.float64]
    repeats: NDArray[np.int64]
    squares: NDArray[np.float64]


def summarize(visits: Mapping[int, Sequence[Visit]], acceptance: Sequence[float]) -> Profile:
    """`visits` is by batch size."""
    sizes = sorted(visits)
    lengths = sorted(visits[sizes[0]][0])
    logs = [np.log([[visit[length] for length in lengths] for visit in visits[size]]) for size in sizes]
    agree = max(AGREE, 4 * _scatter(logs))
    columns = [_column(each, agree) for each in logs]

    repeats = np.array([column.repeats for column in columns]).T
    squares = np.array([column.squares for column in columns]).T
    pooled = squares.sum() / max((repeats - 1).sum(), 1)
    spread = np.sqrt((POOLED_VISITS * pooled + squares) / (POOLED_VISITS + repeats - 1) / repeats)
    step_ms = np.exp([column.log_ms for column in columns]).T
    return Profile(
        batch_sizes=sizes,
        step_ms=dict(zip(lengths, step_ms.round(4).tolist(), strict=True)),
        spread=dict(zip(lengths, np.minimum(spread, 1).round(4).tolist(), strict=True)),
        repeats=dict(zip(lengths, repeats.tolist(), strict=True)),
        acceptance=list(acceptance),
    )


def _scatter(logs: Sequence[NDArray[np.float64]]) -> float:
    """The usual standard deviation of a cell between visits, judged by the quiet half so outliers do not count."""
    changes = [np.diff(np.diff(each, axis=0), axis=1).ravel() for each in logs]
    every = np.abs(np.concatenate(changes))
    return float(np.median(every)) / 0.6745 / 2 if every.size else 0


def _column(logs: NDArray[np.float64], agree: float) -> _Column:
    """`logs` has a row for each visit and a column for each length."""
    count = logs.shape[1]
    level = np.sort(logs - logs.min(axis=0), axis=1)[:, (count - 1) // 2]
    for _ in range(2):
        shape = logs - level[:, None]
        sound = np.array([_agreeing(cell, agree) for cell in shape.T]).T
        centre = (shape * sound).sum(axis=0) / sound.sum(axis=0)
        level = level + ((shape - centre) * sound).sum(axis=1) / np.maximum(sound.sum(axis=1), 1)
    residuals = (logs - level[:, None] - centre) * sound
    # Fitting each visit's level used up one of its `count` values.
    squares = (residuals**2).sum(axis=0) * count / max(count - 1, 1)
    return _Column(centre + np.sort(level)[(len(level) - 1) // 2], sound.sum(axis=0), squares)


def _agreeing(values: NDArray[np.float64], agree: float) -> NDArray[np.bool_]:
    """The lowest group of visits that agree, or the lowest visit alone if no two do."""
    for low in np.sort(values):
        group = (values >= low) & (values <= low + agree)
        # Two high outliers can agree by chance, so they do not outvote a lower visit until there are three.
        if group.sum() >= (2 if low == values.min() else 3):
            return np.asarray(group)
    return np.asarray(values == values.min())
