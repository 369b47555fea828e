"""Why tuning stopped."""

import asyncio

from drafttable.errors import DraftTableError


class TuningError(DraftTableError):
    """`reason` becomes the reason of the resource's condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class EngineFailedError(TuningError):
    """The engine crashed or stalled, and has to be started again."""


class StoppedError(asyncio.CancelledError):
    """A cancellation, with what vLLM had last said. It may be why a deadline passed, or a user lost patience."""
