"""Stands in for the kubectl program, with the objects of one made-up cluster. tests/e2e runs the real one."""

import json
import re
import subprocess

from drafttable_cli.kubectl import cluster
from drafttable_operator.runtime.settings import VARIABLE

FORBIDDEN = 'Error from server (Forbidden): User "me" cannot do that'
NO_CRD = 'error: the server doesn\'t have a resource type "drafttables"'


class FakeKubectl:
    def __init__(self, monkeypatch):
        self.objects, self.calls = [], []
        self.sidecars = {}
        """Each pod's answer."""
        self.failures = {}
        """What kubectl prints as it fails, by a pattern of the command lines that it fails on."""
        monkeypatch.setattr(cluster.subprocess, "run", self)
        monkeypatch.setenv("COLUMNS", "120")
        for name in ("NO_COLOR", "FORCE_COLOR"):
            monkeypatch.delenv(name, raising=False)

    def __call__(self, command, **_):
        self.calls.append(command)
        for pattern, message in self.failures.items():
            if re.search(pattern, " ".join(command)):
                return subprocess.CompletedProcess(command, 1, "", f"{message}\n")
        flags = dict(each.partition("=")[::2] for each in command if each.startswith("-"))
        words = [each for each in command[1:] if not each.startswith("-")]
        return subprocess.CompletedProcess(command, 0, self._answer(flags, *words), "")

    def _answer(self, flags, verb, what=None, name=None, *_):
        if verb == "config":
            return "llm" if what == "view" else "staging\nproduction\n"
        if verb != "get":
            return ""
        if "--raw" in flags:
            pod = re.search(r"/pods/(.*):9488/proxy/status$", what)
            return self.sidecars[pod[1]] if pod else "{}"
        namespace = flags.get("--namespace", "llm")
        found = [
            each
            for each in self.objects
            if f"{each['kind'].lower()}s" == what.partition(".")[0]
            and name in (None, each["metadata"]["name"])
            and ("--all-namespaces" in flags or each["metadata"].get("namespace", namespace) == namespace)
        ]
        if flags["--output"] == "name":
            return "".join(f"{what}/{each['metadata']['name']}\n" for each in found)
        return json.dumps({"items": found}) if name is None else "".join(map(json.dumps, found))


def operator(watches=("llm",), ready=1, namespace="ops"):
    settings = {"name": "dt", "namespace": namespace, "webhookConfiguration": "dt", "watchNamespaces": watches}
    container = {"name": "operator", "env": [{"name": VARIABLE, "value": json.dumps(settings)}]}
    return {
        "kind": "Deployment",
        "metadata": {"name": "dt", "namespace": namespace},
        "spec": {"template": {"spec": {"containers": [container]}}},
        "status": {"readyReplicas": ready},
    }
