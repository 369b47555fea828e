"""Real vLLM that starts from nothing: no profile, no table and no Job."""

import json

import yaml

from drafttable.table import Table
from hack.demo.kubectl import DEMO, until
from hack.demo.traffic import CREATIVE, Traffic, drafted_per_step
from tests.e2e.site import restarts, url


def test_a_replica_learns_step_costs_and_its_table_from_live_traffic(site):
    resource = yaml.safe_load((DEMO / "drafttable.yaml").read_text())
    resource["spec"] |= {"targetRef": {"name": "smol"}, "tuning": {"policy": "Never"}, "prompts": None}
    template = yaml.safe_load((DEMO / "model-server.yaml").read_text())["spec"]["template"]
    [pod] = site.serve_with(resource, template | {"metadata": {"labels": {"app": "smol"}}})

    def has_learned(status):
        return "liveTable" in status and Table.parse(status["liveTable"]).length_at(4) <= 1

    with Traffic(url(pod), CREATIVE) as traffic:
        assert drafted_per_step(url(pod), 5) > 0
        status = site.wait_for("smol", has_learned, "a shorter length", 1000)
        until(lambda: drafted_per_step(url(pod)) < 1.5, "vLLM's counters to follow", 300)
    live = json.loads(site.stored("smol")["live.json"])
    assert live["costs"]
    assert live["safeTransitions"]
    assert (status["Tuned"]["reason"], status["canary"]) == ("LearningLive", pod["metadata"]["name"])
    assert (traffic.failures, restarts(site.pods("smol")[0]), site.jobs("smol")) == ([], 0, [])
