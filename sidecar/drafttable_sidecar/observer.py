"""Turns running totals into what happened since the last look, across resets and a change of source."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal

from drafttable.formats import Counts, Report


class Observer:
    def __init__(self) -> None:
        self._instances: list[str] = []
        self._counted: Counts | None = None
        self._scraped: Counts | None = None
        self.source: Literal["metrics", "plugin"] | None = None

    def observe(self, reports: Sequence[Report], scraped: Counts | None) -> Counts:
        """Acceptance comes from vLLM's metrics while they are sound, else from the plugin's own counts."""
        instances = [report.instance for report in reports]
        counted = _total([report.counts for report in reports])
        if instances != self._instances:
            self._counted = self._scraped = None
        from_plugin, from_metrics = _news(counted, self._counted), _news(scraped, self._scraped)
        self._instances, self._counted, self._scraped = instances, counted, scraped
        self.source = "metrics" if scraped else "plugin"
        if from_plugin and from_metrics:
            return dataclasses.replace(from_plugin, accepted=from_metrics.accepted, verified=from_metrics.verified)
        return from_plugin or Counts()


def _news(now: Counts | None, before: Counts | None) -> Counts | None:
    if now is None or before is None:
        return None
    news = now.since(before)
    return news if min(news.steps, *news.accepted, *news.verified, 0) >= 0 else None


def _total(counts: Sequence[Counts]) -> Counts:
    return Counts(
        steps=sum(each.steps for each in counts),
        tokens=sum(each.tokens for each in counts),
        accepted=[sum(column) for column in zip(*(each.accepted for each in counts), strict=False)],
        verified=[sum(column) for column in zip(*(each.verified for each in counts), strict=False)],
    )
