"""Kubernetes objects stay plain dictionaries here, so that fields newer than this code pass through."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

Object = dict[str, Any]


def dig(data: Any, *path: str) -> Any:
    """The value at `path`, or None if any step is missing."""
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def condition(obj: Object, kind: str) -> Object:
    return next((each for each in dig(obj, "status", "conditions") or [] if each.get("type") == kind), {})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0
