"""From `helm install` to a corrected table on real vLLM, and then every fault, under traffic.

The tests of this file are one story and share one model server, so they run in order.
"""

import base64
import json
import os
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from drafttable.table import Table
from drafttable_operator.runtime.certificate import issue
from hack.demo.kubectl import CHART, DEMO, CommandError, run, until
from hack.demo.traffic import CREATIVE, REPETITIVE, Traffic, chat, drafted_per_step, samples, total
from tests.e2e.site import Site, containers, is_ready, restarts, sidecar, url

SERVER = "optimized-baseline-cpu-vllm-decode"
GUIDE = "llm-d.ai/guide=optimized-baseline"
CONFIG_MAP = "smol-drafttable"
WEBHOOK = "drafttable.llm-d-optimized-baseline"
VALUES = ["--set=operator.pollSeconds=2,operator.auditSeconds=5,webhook.timeoutSeconds=30"]
GREEDY = [*REPETITIVE[:2], {"messages": CREATIVE[1]["messages"], "temperature": 0, "max_tokens": 24}]


@pytest.fixture(scope="module")
def guide():
    site = Site("llm-d-optimized-baseline").create()
    site.install(*VALUES, "--take-ownership", "--force-conflicts")
    site.kubectl("apply", "-f", DEMO / "model-server.yaml")
    site.kubectl("create", "configmap", "sample-prompts", f"--from-file={DEMO / 'prompts.jsonl'}")
    site.kubectl("rollout", "status", f"deployment/{SERVER}", "--timeout=10m")
    yield site
    site.remove()


@pytest.fixture(scope="module")
def untouched(guide):
    """The server before DraftTable, and its greedy answers."""
    [pod] = guide.list("pods", GUIDE)
    return SimpleNamespace(pod=pod, answers=[chat(url(pod), body) for body in GREEDY])


@pytest.fixture(scope="module")
def tuned(guide, untouched):
    """What was seen while tuning. The operator is killed in the middle of it."""
    guide.kubectl("apply", "-f", DEMO / "drafttable.yaml")
    midway = guide.wait_for("smol", lambda s: s.get("tuning", {}).get("percent"), "some progress", 600)
    in_pool = guide.list("pods", GUIDE)
    guide.kill_operator()
    status = guide.wait_for("smol", lambda s: s["Tuned"]["reason"] != "Tuning", "the Job to end", 900)
    assert status["Tuned"]["reason"] == "Tuned", status["Tuned"]["message"]
    return SimpleNamespace(midway=midway, in_pool=in_pool, status=guide.reason("smol", "Applied", "NeedsRestart"))


@pytest.fixture(scope="module")
def pod(guide, tuned):
    command = tuned.status["Ready"]["message"].partition("kubectl ")[2]
    run("kubectl", *command.split())
    guide.kubectl("wait", "drafttable/smol", "--for=condition=Ready", "--timeout=10m")
    guide.kubectl("rollout", "status", f"deployment/{SERVER}", "--timeout=5m")
    [pod] = guide.list("pods", GUIDE)
    return pod


@pytest.fixture(scope="module")
def traffic(pod):
    with Traffic(url(pod), REPETITIVE) as traffic:
        yield traffic
    assert (traffic.failures, traffic.answered > 0) == ([], True)


@pytest.fixture
def unharmed(guide, pod, traffic):
    """Whatever the test does, the same pod must serve right through it."""
    before = guide.get("pod", pod["metadata"]["name"])
    yield
    drafted_per_step(url(pod), 3)  # It still takes steps.
    after = guide.get("pod", pod["metadata"]["name"])
    assert traffic.failures == []
    assert restarts(after) == 0
    assert is_ready(after)
    assert ready_since(after) == ready_since(before)


@pytest.fixture
def recovers(guide, unharmed):
    """And afterwards the status is true, with the same profile and no second Job."""
    profile, jobs = guide.stored("smol")["profile.json"], [job["metadata"]["uid"] for job in guide.jobs("smol")]
    yield
    guide.reason("smol", "Ready", "Ready")
    assert guide.stored("smol")["profile.json"] == profile
    assert [job["metadata"]["uid"] for job in guide.jobs("smol")] == jobs


def until_vllm_drafts(pod, length):
    """One look is not enough: it may fall on a trial, or on steps from before a change."""
    until(lambda: abs(drafted_per_step(url(pod)) - length) < 0.6, f"vLLM's counters to show length {length}", 240)


def ready_since(pod):
    return next(each["lastTransitionTime"] for each in pod["status"]["conditions"] if each["type"] == "Ready")


def test_one_job_measures_and_then_releases_its_resources(guide, tuned, untouched):
    [job] = guide.jobs("smol")
    [job_pod] = guide.list("pods", "drafttable.dev/owner=smol")
    assert (job["status"]["succeeded"], job_pod["status"]["phase"]) == (1, "Succeeded")
    assert [each["metadata"]["uid"] for each in tuned.in_pool] == [untouched.pod["metadata"]["uid"]]
    assert 0 < tuned.midway["tuning"]["percent"] < 100
    assert "lighthouse" not in guide.kubectl("logs", job_pod["metadata"]["name"]) + json.dumps(guide.stored("smol"))


def test_the_profile_and_the_table_land_in_the_config_map(guide, tuned):
    data = guide.stored("smol")
    profile, table = json.loads(data["profile.json"]), json.loads(data["table.json"])
    assert (profile["batchSizes"][0], profile["batchSizes"][-1], sorted(profile["stepMs"])) == (1, 4, list("0123"))
    assert (profile["engine"]["vllmVersion"], profile["prompts"]["used"]) == ("0.35.0", 4)
    assert [boot["purpose"] for boot in profile["boots"]] == ["Profile", "Table"]
    assert profile["acceptance"][2] > 0.5
    assert table == tuned.status["table"]
    assert json.loads(data["speculative-config.json"]) == yaml.safe_load((DEMO / "drafttable.yaml").read_text())[
        "spec"
    ]["speculative"] | {"num_speculative_tokens_per_batch_size": table}


def test_the_new_pod_has_the_plugin_and_its_own_command_line(pod, untouched):
    before, after = untouched.pod["spec"]["containers"][0], pod["spec"]["containers"][0]
    assert containers(pod) == ["modelserver", "drafttable"]
    assert (after["command"], after["args"]) == (before["command"], before["args"])


def test_kubectl_shows_what_happened(guide, tuned, pod):
    header, row = guide.kubectl("get", "drafttable").splitlines()
    assert header.split() == ["NAME", "TARGET", "MODE", "TABLE", "GAIN", "APPLIED", "READY", "REASON", "AGE"]
    for text in (
        f"deployment/{SERVER}",
        "Adaptive",
        str(Table.parse(tuned.status["table"])),
        "% vs fixed 3",
        "1/1",
        "True",
    ):
        assert text in row
    until(lambda: "Applied" in guide.events("smol"), "the event, which follows the status")
    described = guide.kubectl("describe", "drafttable", "smol")
    assert "Conditions:" in described
    assert all(reason in described.partition("Events:")[2] for reason in ("Tuning", "Tuned", "NeedsRestart", "Applied"))


def test_greedy_output_is_the_same_as_without_the_plugin(pod, untouched):
    assert [chat(url(pod), body) for body in GREEDY] == untouched.answers
    assert total(samples(url(pod)), "vllm:spec_decode_num_accepted_tokens_total") > 0


def test_vllm_drafts_by_the_tuned_table_and_without_a_shift_it_stays(guide, tuned, pod, unharmed):
    table = Table.parse(tuned.status["table"])
    assert table.length_at(4) >= 2
    until_vllm_drafts(pod, table.length_at(4))
    reviews = sidecar(pod)["reviews"]
    until(lambda: sidecar(pod)["reviews"] >= reviews + 3, "three more reviews", 300)
    # After one slow scrape, a report names the plugin's own counts as its source.
    report = until(lambda: (found := sidecar(pod))["acceptanceSource"] == "metrics" and found, "a scrape of vLLM")
    assert (report["table"], report["corrections"]) == (table.to_json(), 0)


def test_a_shift_in_traffic_corrects_the_live_table(guide, tuned, pod, traffic, unharmed):
    traffic.requests = CREATIVE
    status = guide.wait_for("smol", lambda status: status["liveTable"][-1][2] <= 1, "a correction", 800)
    until(lambda: drafted_per_step(url(pod)) < 1.5, "vLLM's counters to follow", 300)
    assert status["table"] == tuned.status["table"]
    assert "acceptance" in status["corrections"][-1]["reason"]
    assert json.loads(guide.stored("smol")["live.json"])["table"][-1][2] <= 1
    assert total(samples(url(pod, 9488)), "drafttable_corrections_total") >= 1
    assert "Corrected" in guide.events("smol")


def test_a_killed_controller_comes_back_with_what_it_had_learned(guide, pod, recovers):
    before = sidecar(pod)
    kill = "import os, psutil; [os.kill(each.pid, 9) for each in psutil.Process(1).children()]"
    guide.kubectl("exec", pod["metadata"]["name"], "-c", "drafttable", "--", "python3", "-c", kill)
    until(lambda: "restarting it" in guide.kubectl("logs", pod["metadata"]["name"], "-c", "drafttable"), "a restart")

    def is_back():
        try:
            return (report := sidecar(pod))["state"] == "Applied" and report
        except OSError:
            return False

    after = until(is_back, "the controller")
    assert after["corrections"] >= before["corrections"]
    assert after["table"][-1][2] <= 1


def test_suspend_stops_injection_and_correction_and_leaves_serving_alone(guide, tuned, pod, recovers):
    until(lambda: guide.would_inject(SERVER), "the webhook")
    guide.patch("drafttable", "smol", {"spec": {"suspend": True}})
    guide.reason("smol", "Ready", "Suspended")
    assert not guide.would_inject(SERVER)
    until(lambda: sidecar(pod)["table"] == tuned.status["table"], "the tuned table")
    guide.patch("drafttable", "smol", {"spec": {"suspend": False}})
    until(lambda: sidecar(pod)["table"][-1][2] <= 1, "the learned table")


def test_static_mode_returns_to_the_tuned_table_with_no_restart(guide, tuned, pod, recovers):
    guide.patch("drafttable", "smol", {"spec": {"mode": "Static"}})
    until(lambda: sidecar(pod)["table"] == tuned.status["table"], "the tuned table")
    until_vllm_drafts(pod, tuned.status["table"][-1][2])


def test_a_corrupted_config_map_is_repaired(guide, recovers):
    before = guide.stored("smol")
    guide.patch("configmap", CONFIG_MAP, {"data": dict.fromkeys(before, "{not json")})
    del before["live.json"]  # A merge may rewrite it at any time.
    until(lambda: before.items() <= guide.stored("smol").items(), "the repair")
    assert json.loads(guide.stored("smol")["live.json"])["version"] == 1


def test_a_deleted_config_map_comes_back_even_if_the_operator_was_down(guide, pod, recovers):
    with guide.operator_stopped():
        guide.kubectl("delete", "configmap", CONFIG_MAP)
        assert not guide.would_inject(SERVER)  # With the webhook stopped, pods are still admitted.
    until(lambda: "profile.json" in guide.stored("smol"), "the ConfigMap")
    until(lambda: guide.would_inject(SERVER), "the webhook")


def test_an_expired_certificate_is_replaced(guide, pod, recovers):
    pair = issue(f"drafttable.{guide.name}.svc", datetime.now(UTC) - timedelta(days=400))
    certificate, key = (base64.b64encode(each).decode() for each in pair)
    guide.patch("secret", "drafttable", {"data": {"tls.crt": certificate, "tls.key": key}})
    wipe = [{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": certificate}]
    guide.kubectl("patch", "mutatingwebhookconfiguration", WEBHOOK, "--type=json", "--patch", json.dumps(wipe))
    until(lambda: guide.get("secret", "drafttable")["data"]["tls.crt"] != certificate, "a new certificate")
    until(lambda: guide.would_inject(SERVER), "the webhook")


def test_the_operator_carries_on_after_the_api_server_restarts(guide, recovers):
    pid_file = Path(os.environ["KUBECONFIG"]).with_name("apiserver.pid")
    pid = pid_file.read_text()
    os.kill(int(pid), signal.SIGKILL)

    def is_back():
        try:
            return pid_file.read_text() != pid and guide.kubectl("get", "--raw", "/readyz")
        except CommandError:
            return False

    until(is_back, "the API server", 180)
    guide.patch("drafttable", "smol", {"spec": {"suspend": True}})
    guide.reason("smol", "Ready", "Suspended", 180)
    guide.patch("drafttable", "smol", {"spec": {"suspend": False}})


def test_helm_upgrade_restores_the_crd_too(guide, pod, recovers):
    columns = "/spec/versions/0/additionalPrinterColumns"
    older = json.dumps([{"op": "remove", "path": columns}])
    guide.kubectl("patch", "crd", "drafttables.drafttable.dev", "--type=json", "--patch", older)
    guide.install(*VALUES, "--set=operator.maxConcurrentJobs=2", "--force-conflicts")
    until(lambda: "GAIN" in guide.kubectl("get", "drafttable"), "the columns")
    until(lambda: guide.would_inject(SERVER), "the webhook")


def test_applying_the_rendered_chart_twice_changes_nothing_the_second_time(guide, pod, recovers):
    values = guide.helm("get", "values", "drafttable", "-o", "json")
    rendered = run("helm", "template", "drafttable", CHART, "-n", guide.name, "-f", "-", stdin=values)
    certificate = guide.get("secret", "drafttable")["data"]
    guide.kubectl("apply", "-f", "-", stdin=rendered)

    def generations():
        objects = [guide.get("deployment", "drafttable"), guide.get("mutatingwebhookconfiguration", WEBHOOK)]
        return [each["metadata"]["generation"] for each in objects]

    before = generations()
    guide.kubectl("apply", "-f", "-", stdin=rendered)
    assert generations() == before
    assert guide.get("secret", "drafttable")["data"] == certificate
    until(lambda: guide.would_inject(SERVER), "the webhook")


def test_uninstalling_and_deleting_leave_serving_running_and_nothing_stuck(guide, tuned, pod, unharmed):
    guide.helm("uninstall", "drafttable", "--wait")
    guide.kubectl("delete", "drafttable", "smol", "--timeout=30s")
    until(lambda: not guide.stored("smol") and not guide.jobs("smol"), "its ConfigMap and Job to go")
    assert guide.get("mutatingwebhookconfiguration", WEBHOOK) is None
    until_vllm_drafts(pod, tuned.status["table"][-1][2])
