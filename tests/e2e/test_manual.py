"""The README's commands for llm-d's guide, as written, with a simulated server under the guide's name."""

import shlex

from hack.demo.kubectl import IMAGE, ROOT, run
from tests.e2e.site import Site, pod_template, workload
from tests.support import commands

SERVER = "optimized-baseline-nvidia-gpu-vllm-decode"


def test_the_readme_leads_from_the_guide_to_a_tuned_deployment(crd, tmp_path, monkeypatch):
    site = Site("manual").create()
    site.apply(workload(SERVER, pod_template(SERVER, "--pace-ms=1", "--acceptance=1", "--max-num-seqs=4")))
    repository, _, tag = IMAGE.partition(":")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    (tmp_path / "examples").mkdir()

    def here(text):
        text = text.replace("llm-d-optimized-baseline", site.name).replace("--timeout=2h", "--timeout=8m")
        values = f"{repository},image.tag={tag},crds.install=false,webhook.timeoutSeconds=30"
        return text.replace("registry.example.com/drafttable", values)

    example = "examples/optimized-baseline.yaml"
    (tmp_path / example).write_text(here((ROOT / example).read_text()))
    build, *steps = commands("README.md", "Beside llm-d")
    try:
        assert build.startswith("make image")
        for step in steps:
            output = run(*shlex.split(here(step)))
        assert f"deployment/{SERVER}" in output
        assert site.applied("qwen3-32b")["Tuned"]["reason"] == "Tuned"
    finally:
        site.remove()
