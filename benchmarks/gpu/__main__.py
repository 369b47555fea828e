"""Runs the pieces that have no result yet, each in a process of its own, and then sums up all the results."""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.gpu.pieces import PIECE_S, PIECES
from benchmarks.gpu.rig import H100, REHEARSAL, Rig
from benchmarks.gpu.summary import summary
from drafttable.errors import DraftTableError

TOTAL_S = 25 * 60
LEAST_S = 60
"""No boot is quicker."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"default: all, which are {', '.join(PIECES)}")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--vllm", required=True, help="the command that runs vLLM 0.35")
    parser.add_argument("--old-vllm", help="the command that runs vLLM 0.31")
    parser.add_argument("--rehearse", action="store_true", help="at the sizes of the test engine on a CPU")
    parser.add_argument("--here", choices=PIECES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.pieces) - set(PIECES):
        parser.error(f"no piece is called {min(unknown)!r}. Choose from {', '.join(PIECES)}")
    rig = Rig(REHEARSAL if args.rehearse else H100, args.results.resolve(), args.vllm, args.old_vllm)
    rig.results.mkdir(parents=True, exist_ok=True)
    if args.here:
        PIECES[args.here](rig)
        return 0

    def undone() -> list[str]:
        return [name for name in args.pieces or PIECES if not (rig.results / f"{name}.json").exists()]

    deadline = time.monotonic() + TOTAL_S
    for name in undone():
        if (left_s := deadline - time.monotonic()) < LEAST_S:
            break
        succeeded = run(name, min(left_s, PIECE_S), rig.results)
        (rig.results / "summary.md").write_text(summary(rig.results))
        if name == "profile" and not succeeded:  # The others need it. Any other failure costs only its own answer.
            break
    print(summary(rig.results), end="")
    if left := undone():
        print(f"Not done: {', '.join(left)}. The same call resumes, and the logs are in {rig.results}", file=sys.stderr)
    return bool(left)


def run(name: str, limit_s: float, results: Path) -> bool:
    started = time.monotonic()
    print(f"{name}: starting", file=sys.stderr)
    with subprocess.Popen([sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], f"--here={name}"]) as piece:
        try:
            piece.wait(limit_s)
        except subprocess.TimeoutExpired:
            family = psutil.Process(piece.pid).children(recursive=True)
            for process in (*family, piece):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, timeout=5)  # Until they have ended, they hold the GPU's memory.
    line = f"{name}: {'failed' if piece.returncode else 'done'} after {time.monotonic() - started:.0f} s"
    print(line, file=sys.stderr)
    with (results / "pieces.log").open("a") as log:
        print(line, file=log)
    return not piece.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except DraftTableError as error:
        sys.exit(f"Error: {error}")
