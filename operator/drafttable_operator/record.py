"""What the operator remembers about a DraftTable. It lives in the ConfigMap, beside what it describes."""

from __future__ import annotations

from typing import Any

from drafttable.model import Model, Stored


class Tuned(Model):
    """The circumstances of the stored profile."""

    profile_id: str
    fingerprint: str
    token: str
    workload_id: str
    speculative: dict[str, Any]


class Halt(Model):
    """A configuration that new pods no longer get."""

    config: str
    generation: int
    reason: str
    message: str


class Record(Stored):
    tuned: Tuned | None = None
    config: str | None = None
    """What new pods are created with."""
    injecting_since: float | None = None
    proven: bool = False
    """Whether a server has come up on `config`. Until then only one replica gets it."""
    canary: str | None = None
    halt: Halt | None = None
