"""kubectl and helm for one namespace. The demo and the end-to-end tests share this."""

import json
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "hack/demo"
CHART = ROOT / "charts/drafttable"
IMAGE = "localhost/drafttable:dev"


class CommandError(RuntimeError):
    pass


def run(*command, stdin=None):
    result = subprocess.run([*map(str, command)], input=stdin, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CommandError(f"{' '.join(map(str, command))}: {result.stderr.strip()}")
    return result.stdout


def until(check, what, seconds=120, explain=None):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}" + (f"\n{explain()}" if explain else ""))
        time.sleep(0.5)
    return found


class Namespace:
    def __init__(self, name, context=None):
        self.name = name
        self.command = ["kubectl", "--namespace", name, *(["--context", context] if context else [])]
        self._helm = ["helm", "--namespace", name, *(["--kube-context", context] if context else [])]

    def kubectl(self, *args, stdin=None):
        return run(*self.command, *args, stdin=stdin)

    def helm(self, *args):
        return run(*self._helm, *args)

    def install(self, *flags, image=IMAGE):
        repository, _, tag = image.rpartition(":")
        values = [f"--set-string=image.repository={repository},image.tag={tag}", "--set=operator.mergeSeconds=5"]
        self.helm("upgrade", "--install", "drafttable", CHART, *values, *flags, "--wait", "--timeout=5m")

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def patch(self, kind, name, patch, *flags):
        self.kubectl("patch", kind, name, "--type=merge", "--patch", json.dumps(patch), *flags)

    def get(self, kind, name):
        """None if there is none."""
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def list(self, kind, selector=""):
        found = json.loads(self.kubectl("get", kind, "--selector", selector, "-o", "json"))["items"]
        return [each for each in found if "deletionTimestamp" not in each["metadata"]]

    def status(self, name):
        """A DraftTable's status, with its conditions also by type. Empty until it is about the current spec."""
        resource = self.get("drafttable", name)
        status = resource.get("status", {})
        if status.get("observedGeneration") != resource["metadata"]["generation"]:
            return {}
        return status | {each["type"]: each for each in status["conditions"]}
