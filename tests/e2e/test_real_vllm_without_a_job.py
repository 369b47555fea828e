"""Real vLLM that starts from nothing: no profile, no table and no Job."""

import json

from drafttable.table import Table
from hack.demo import server
from hack.demo.kubectl import until
from hack.demo.traffic import Traffic, drafted_per_step, greedy
from tests.e2e.site import decode_steps, restarts, url

MAX_NUM_SEQS = 8


def test_a_saturated_replica_learns_step_costs_and_its_table_from_live_traffic(site):
    resource = server.draft_table()
    resource["spec"] |= {"targetRef": {"name": "tiny"}, "tuning": {"policy": "Never"}, "prompts": None}
    template = server.deployment("0.31.0")["spec"]["template"]
    [pod] = site.serve_with(resource, template | {"metadata": {"labels": {"app": "tiny"}}})
    requests = greedy(server.prompts(site, pod["metadata"]["name"], "unfamiliar"))

    def has_learned(status):
        return "liveTable" in status and Table.parse(status["liveTable"]).length_at(MAX_NUM_SEQS) <= 1

    assert not has_learned(site.status("tiny"))
    with Traffic(url(pod), requests, MAX_NUM_SEQS + 2) as traffic:
        assert drafted_per_step(url(pod), 5) > 0
        status = site.wait_for("tiny", has_learned, "a shorter length", 300)
        until(lambda: drafted_per_step(url(pod)) < 1.5, "vLLM's counters to follow", 300)
    live = json.loads(site.stored("tiny")["live.json"])
    assert live["costs"]
    assert live["safeTransitions"]
    assert (status["Tuned"]["reason"], status["canary"]) == ("LearningLive", pod["metadata"]["name"])
    assert (traffic.failures, restarts(site.pods("tiny")[0]), site.jobs("tiny")) == ([], 0, [])
    assert [step for step in decode_steps(site, pod) if step["missed"]] == []
