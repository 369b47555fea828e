"""The demo with no cluster: `drafttable tune`, then `drafttable serve` under shifting traffic."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from hack.demo.kubectl import DEMO, ROOT, until
from hack.demo.story import say
from hack.demo.traffic import CREATIVE, REPETITIVE, Traffic, drafted_per_step, fetch

DRAFTTABLE = str(ROOT / ".venv/bin/drafttable")
SPEC = yaml.safe_load((DEMO / "drafttable.yaml").read_text())["spec"]
TUNE_FLAGS = ["--prompts", str(DEMO / "prompts.jsonl"), "--temperature=0", "--max-tokens=48", "--allow-noise"]
SERVE_FLAGS = [
    f"--window-steps={SPEC['adaptation']['windowSteps']}",
    f"--prior-weight={SPEC['adaptation']['priorWeight']}",
]


_reserved = []


def free_port():
    """It stays bound, so that nobody else is given it. A server that sets SO_REUSEADDR can still listen there."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def vllm_command(port):
    """The demo's model server, with the drafter that its DraftTable names."""
    [container] = yaml.safe_load((DEMO / "model-server.yaml").read_text())["spec"]["template"]["spec"]["containers"]
    speculative = f"--speculative-config={json.dumps(SPEC['speculative'])}"
    return [
        str(ROOT / "hack/cpu-vllm/vllm"),
        "serve",
        *container["args"],
        speculative,
        "--host=127.0.0.1",
        f"--port={port}",
    ]


@contextlib.contextmanager
def serving(flags, command, port, **options):
    """Runs `drafttable serve`. Yields vLLM's address, and a function that returns the controller's status."""
    status_port, url = free_port(), f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [DRAFTTABLE, "serve", f"--status-port={status_port}", *flags, "--", *command], **options
    ) as process:

        def status():
            return json.loads(fetch(f"http://127.0.0.1:{status_port}/status"))

        def is_up():
            if process.poll() is not None:
                raise RuntimeError(f"drafttable serve exited with code {process.returncode}")
            with contextlib.suppress(OSError):
                return fetch(f"{url}/v1/models") and status()["state"] != "Starting"

        try:
            until(is_up, "the server", 600)
            yield url, status
        finally:
            process.terminate()


def main():
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as out,
        Path(os.environ["DRAFTTABLE_CACHE"], "logs/demo-vllm.log").open("w") as log,
    ):
        say("drafttable tune: booting real vLLM on the CPU and measuring it")
        tune = [DRAFTTABLE, "tune", "--no-verify", "--out", out, *TUNE_FLAGS, "--", *vllm_command(port)]
        if code := subprocess.call(tune):
            sys.exit(code)
        say(f"drafttable serve: the same server with the plugin and the controller (its output is in {log.name})")
        server = serving(["--profile", out, *SERVE_FLAGS], vllm_command(port), port, stdout=log, stderr=log)
        with server as (url, status), Traffic(url, REPETITIVE) as traffic:
            tuned = status()["table"]
            say(f"Repetitive traffic: table {tuned}, {drafted_per_step(url, 30):.1f} guesses per request and step")
            say("Shifting to creative traffic, where the drafter is mostly wrong")
            traffic.requests = CREATIVE
            until(lambda: status()["table"][-1][2] <= 1, "a correction", 900)
            say(f"Corrected to {status()['table']}: {status()['changes'][-1]['reason']}")
            say(f"vLLM's counters now show {drafted_per_step(url, 30):.1f} guesses per request and step")
        say(f"Done: {traffic.answered} requests answered, {len(traffic.failures)} failed")
    sys.exit(bool(traffic.failures))


if __name__ == "__main__":
    main()
