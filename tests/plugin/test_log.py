"""The plugin shares its output with vLLM's threads."""

import sys
from types import SimpleNamespace

from drafttable_vllm.log import log


def test_a_line_is_written_in_one_piece(monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=writes.append, flush=lambda: None))
    log("the table is now 1-8:1")
    assert list(filter(None, writes)) == ["drafttable: the table is now 1-8:1\n"]
