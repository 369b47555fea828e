"""What a sidecar says about its replica. The operator does not trust it, so every part is bounded."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from drafttable.model import Stored, TableField
from drafttable.policy import CHANGES_KEPT, Change
from drafttable.profile import MAX_BATCH_SIZE, MAX_LENGTH, Acceptance
from drafttable.table import Table

STATUS_PATH = "/status"
SIDECAR_PORT = 9488
MAX_RANGES = 128

ReplicaState = Literal["Starting", "Applied", "NeedsRestart", "Inactive"]
Name = Annotated[str, Field(max_length=64)]


def _bounded(table: Table) -> Table:
    if len(table.ranges) > MAX_RANGES or table.max_batch_size > MAX_BATCH_SIZE or table.max_length > MAX_LENGTH:
        raise ValueError("the table is too large")
    return table


class ReplicaReport(Stored):
    state: ReplicaState
    message: Annotated[str, AfterValidator(lambda text: text[:1000])] = ""
    reason: Name | None = None
    """Why it is inactive."""
    boot_id: Name | None = None
    bundle_id: Name | None = None
    profile_id: Name | None = None
    vllm_version: Name | None = None
    table: Annotated[TableField, AfterValidator(_bounded)] | None = None
    """The table that the engine confirms it is using."""
    acceptance: Acceptance | None = None
    acceptance_source: Literal["metrics", "plugin"] | None = None
    batch_size: int = Field(default=0, ge=0, le=MAX_BATCH_SIZE)
    reviews: int = Field(default=0, ge=0, lt=2**31)
    corrections: int = Field(default=0, ge=0, lt=2**31)
    changes: list[Change] = Field(default_factory=list, max_length=CHANGES_KEPT)
