"""One thing that the status has to say."""

from typing import NamedTuple


class Finding(NamedTuple):
    reason: str
    message: str
    is_fault: bool = False
    """Whether it makes the resource Degraded."""
