"""Runs `drafttable` in this process, as a shell would see it."""

import contextlib
import io
import json
from subprocess import CompletedProcess

import pytest

from drafttable_cli.main import main


def run(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([*map(str, args)])
    return CompletedProcess(args, ended.value.code, out.getvalue(), err.getvalue())


def run_json(*args):
    result = run(*args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*args):
    """The one line with which bad input is refused."""
    result = run(*args)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    return result.stderr
