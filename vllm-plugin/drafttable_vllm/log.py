"""vLLM configures logging for its own loggers only, so the plugin writes its few lines itself."""

import contextlib
import sys


def log(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"drafttable: {message}", file=sys.stderr, flush=True)
