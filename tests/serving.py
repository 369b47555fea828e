"""Runs whole commands against the stand-in, and keeps it busy."""

import contextlib
import json
import sys
import threading
import time
import urllib.request

from hack.demo.local import free_port as free_port
from tests.support import ROOT

DRAFTER = json.dumps({"method": "eagle3", "model": "drafter", "num_speculative_tokens": 3})
DRAFTTABLE = [sys.executable, "-c", "from drafttable_cli.main import main; main()"]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def standin(port, *flags):
    script = str(ROOT / "tests/standin.py")
    return [sys.executable, script, "serve", f"--port={port}", f"--speculative-config={DRAFTER}", *flags]


def fetch(port, path, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    with _opener.open(request, timeout=60) as response:
        return response.read().decode()


def until(check, what, seconds=120):
    """Polls until `check` gives something true. A server that is not up yet counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := check():
                return found
        time.sleep(0.05)
    raise TimeoutError(f"waited {seconds} s for {what}")


class Load:
    """Keeps `concurrency` requests open on a port while in a `with` block."""

    def __init__(self, port, concurrency, **body):
        self.body = {"prompt": "hello", "max_tokens": 200} | body
        self.answered = 0
        self._port, self._concurrency, self._stop = port, concurrency, threading.Event()

    def __enter__(self):
        for _ in range(self._concurrency):
            threading.Thread(target=self._ask, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stop.set()

    def _ask(self):
        while not self._stop.is_set():
            try:
                fetch(self._port, "/v1/completions", self.body)
                self.answered += 1
            except OSError:
                self._stop.wait(0.1)
