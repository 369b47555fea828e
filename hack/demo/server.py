"""The demo's model server on a cluster, and the prompts that its image carries. The end-to-end tests share this."""

import yaml

from hack.demo.kubectl import DEMO

NAME = "optimized-baseline-cpu-vllm-decode"


def deployment(version=None, image=None):
    """By default with the image's own version of vLLM."""
    found = yaml.safe_load((DEMO / "model-server.yaml").read_text())
    [container] = found["spec"]["template"]["spec"]["containers"]
    container["image"] = image or container["image"]
    if version:
        container["env"].append({"name": "PATH", "value": f"/opt/vllm-{version}/bin:/usr/local/bin:/usr/bin"})
    return found


def draft_table():
    return yaml.safe_load((DEMO / "drafttable.yaml").read_text())


def read(site, pod, path):
    return site.kubectl("exec", pod, "-c", "modelserver", "--", "cat", path)


def prompts(site, pod, kind):
    """The text of a prompt file: `familiar` to the drafter, or `unfamiliar`."""
    return read(site, pod, f"/opt/tiny/{kind}.jsonl")


def deploy(site, version=None, image=None):
    """Starts the server, and stores its familiar prompts as the sample that the DraftTable names."""
    site.apply(deployment(version, image))
    site.kubectl("rollout", "status", f"deployment/{NAME}", "--timeout=15m")
    sample = prompts(site, f"deployment/{NAME}", "familiar")
    site.kubectl("create", "configmap", "sample-prompts", "--from-file=prompts.jsonl=/dev/stdin", stdin=sample)
