"""The demo itself: `python -m hack.demo.story`, on a cluster that already has the two images."""

import argparse
import contextlib
import re
import subprocess
import sys
import time

import yaml

from hack.demo.kubectl import DEMO, IMAGE, ROOT, CommandError, Namespace, run, until
from hack.demo.traffic import CREATIVE, REPETITIVE, Traffic, drafted_per_step

NAMESPACE = "drafttable-demo"
SERVER = "deployment/optimized-baseline-cpu-vllm-decode"
STARTED = time.monotonic()


def say(text):
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"[{minutes}:{seconds:02}] {text}", flush=True)


def show(site, *args):
    print(f"\n$ kubectl {' '.join(args)}\n{site.kubectl(*args)}", flush=True)


def follow(site, describe, done, seconds):
    """Print `describe(status)` whenever it changes, until `done(status)`."""
    last = None

    def check():
        nonlocal last
        if not (status := site.status("smol")):
            return False
        if status["Degraded"]["status"] == "True":
            sys.exit(f"The demo cannot go on: {status['Degraded']['message']}")
        if (text := describe(status)) != last:
            say(f"  {text}")
        last = text
        return done(status)

    until(check, "the DraftTable", seconds)


@contextlib.contextmanager
def forwarded(site, pod):
    """The pod's address from here, on any cluster."""
    with subprocess.Popen([*site.command, "port-forward", pod, ":8000"], stdout=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r":(\d+) ->", process.stdout.readline())
            if not port:
                sys.exit("The demo cannot go on: kubectl port-forward failed")
            yield f"http://127.0.0.1:{port[1]}"
        finally:
            process.terminate()


def deploy(site, image, server_image):
    say("Installing the chart")
    has_crd = site.get("crd", "drafttables.drafttable.dev")
    owner = has_crd and has_crd["metadata"].get("annotations", {}).get("meta.helm.sh/release-namespace")
    site.install("--create-namespace", f"--set=crds.install={not has_crd or owner == NAMESPACE}".lower(), image=image)
    say("Starting a model server: real vLLM on the CPU, with no speculation")
    site.kubectl("delete", "drafttable/smol", SERVER, "configmap/sample-prompts", "--ignore-not-found")
    server = yaml.safe_load((DEMO / "model-server.yaml").read_text())
    server["spec"]["template"]["spec"]["containers"][0]["image"] = server_image
    site.apply(server)
    site.kubectl("create", "configmap", "sample-prompts", f"--from-file={DEMO / 'prompts.jsonl'}")
    site.kubectl("rollout", "status", SERVER, "--timeout=15m")


def tune(site):
    say("Applying a DraftTable. A Job boots a copy of the server and measures it")
    site.kubectl("apply", "-f", DEMO / "drafttable.yaml")
    follow(
        site,
        lambda status: re.sub(r"\d%$", "0%", status["Tuned"]["message"]),
        lambda status: status["Tuned"]["status"] == "True",
        1800,
    )
    show(site, "get", "drafttable")
    say("Restarting the server, as the status asks. Its new pod gets the plugin and the sidecar")
    site.kubectl("rollout", "restart", SERVER)
    site.kubectl("rollout", "status", SERVER, "--timeout=15m")
    site.kubectl("wait", "drafttable/smol", "--for=condition=Ready", "--timeout=5m")
    show(site, "get", "drafttable")


def shift(site):
    pod = site.status("smol")["replicas"][0]["name"]

    def learned(status):
        replica = status["replicas"][0]
        return f"acceptance {replica.get('acceptance')}, table {replica.get('table')}"

    with forwarded(site, pod) as url, Traffic(url, REPETITIVE) as traffic:
        say("Sending traffic like the sample: repetitive, so the drafter is mostly right")
        say(f"  vLLM's counters: {drafted_per_step(url, 30):.1f} guesses per request and step")
        say("Shifting to creative traffic, where the drafter is mostly wrong")
        traffic.requests = CREATIVE
        follow(site, learned, lambda status: status["liveTable"][-1][2] <= 1, 900)
        say(f"  vLLM's counters: {drafted_per_step(url, 30):.1f} guesses per request and step")
        print(
            f"\n$ kubectl drafttable status\n{run(ROOT / '.venv/bin/kubectl-drafttable', 'status', *site.command[1:])}"
        )
    restarts = sum(each["restartCount"] for each in site.get("pod", pod)["status"]["containerStatuses"])
    say(f"Done: {traffic.answered} requests answered, {len(traffic.failures)} failed, {restarts} restarts")
    return not traffic.failures


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--context")
    parser.add_argument("--image", default=IMAGE)
    parser.add_argument("--server-image", default="localhost/cpu-vllm:dev")
    args = parser.parse_args()
    site = Namespace(NAMESPACE, args.context)
    try:
        deploy(site, args.image, args.server_image)
        tune(site)
        sys.exit(0 if shift(site) else 1)
    except (CommandError, TimeoutError) as error:
        sys.exit(f"The demo cannot go on: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
