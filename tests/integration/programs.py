"""helm, promtool and the like. The scripts in hack/ fetch them on first use."""

import functools
import json
import os
import subprocess

import yaml

from tests.support import ROOT

CHART = ROOT / "charts/drafttable"


@functools.cache
def environment():
    scripts = ("hack/cluster/tools.sh", "hack/linters.sh")
    folders = [subprocess.check_output([ROOT / script], text=True).strip() for script in scripts]
    # Rendering needs no cluster, and must not find one of the developer's.
    return os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]]), "KUBECONFIG": os.devnull}


def attempt(*command, stdin="", cwd=None):
    """The exit code, and all that was printed."""
    done = subprocess.run(
        list(map(str, command)), input=stdin, cwd=cwd, env=environment(), capture_output=True, text=True
    )
    return done.returncode, done.stdout + (done.stderr if done.returncode else "")


def run(*command, **how):
    code, output = attempt(*command, **how)
    assert code == 0, output
    return output


def render(values=None, chart=CHART):
    """The objects of release `dt` in namespace `ops`. The CRD is slow to parse, so it comes only if asked for."""
    values = {"crds": {"install": False}} | (values or {})
    text = run("helm", "template", "dt", chart, "--namespace=ops", "--values=-", stdin=json.dumps(values))
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]
