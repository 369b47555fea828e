"""`pip install`, into an environment that knows nothing of the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.serving import DRAFTER, free_port
from tests.support import PROFILES, ROOT


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A virtual environment, and a repository of the working tree as it is now."""
    home = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    run("git", "init", "--quiet", "repository", cwd=home)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    git += [f"--git-dir={home / 'repository/.git'}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-verify", "--message=All", cwd=ROOT)
    return home


def wheel(home):
    run(home / "venv/bin/pip", "wheel", "--no-deps", "--wheel-dir=dist", ROOT, cwd=home)
    [path] = home.glob("dist/*.whl")
    return path


def git_url(home):
    return f"git+{(home / 'repository').as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_install_gives_a_drafttable_that_plans_and_tunes(home, source, tmp_path):
    programs = home / "venv/bin"
    run(programs / "pip", "uninstall", "--yes", "drafttable", cwd=home)
    assert not (programs / "drafttable").exists()
    run(programs / "pip", "install", "--no-compile", source(home), cwd=home)
    for file in (PROFILES / "h100-eagle3.json", ROOT / "tests/standin.py"):
        shutil.copy(file, tmp_path)

    planned = json.loads(run(programs / "drafttable", "plan", "h100-eagle3.json", "--json", cwd=tmp_path))
    assert (planned["table"][0][2], planned["table"][-1][1]) == (3, 128)

    # The server sees the libraries but not the installed packages: the plugin must come from tune's staging.
    [site] = home.glob("venv/lib/*/site-packages")
    libraries = tmp_path / "libraries"
    libraries.mkdir()
    for path in site.iterdir():
        if not path.name.startswith("drafttable"):
            (libraries / path.name).symlink_to(path)
    server = f'PYTHONPATH="$PYTHONPATH:libraries" exec "$0" -S standin.py serve --port={free_port()} --max-num-seqs=1'
    flags = ["--out=out", "--no-verify", "--json", "--max-tokens=16", "--temperature=0", f"--speculative={DRAFTER}"]
    tuned = run(
        programs / "drafttable",
        "tune",
        *flags,
        "--",
        "sh",
        "-c",
        f"{server} --acceptance=1",
        programs / "python",
        cwd=tmp_path,
    )
    assert json.loads(tuned)["table"] == json.loads((tmp_path / "out/table.json").read_text()) == [[1, 1, 3]]
