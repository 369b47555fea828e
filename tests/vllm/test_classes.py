"""The plugin against the real classes of each supported vLLM, by way of probe.py."""

import pytest

from drafttable.formats import TABLE_KEY, Settings
from drafttable.table import Table
from tests.vllm.probing import EAGLE, NEW, NGRAM, OLD, both, case, prober

TABLE = Table.parse([[1, 2, 3], [3, 4, 1], [5, 256, 0]])

CASES = {
    "no-plugin": case(None, own=EAGLE | {TABLE_KEY: TABLE.to_json()}, parts=["graphs"]),
    "no-plugin-fixed": case(None, own=EAGLE, parts=["graphs"]),
    "tuning": case(Settings(EAGLE, graph_batch_size=512, tuning=True), "--port=8123", "--api-key=k", parts=["graphs"]),
    "serving": case(Settings(EAGLE, TABLE, reach={2: 64}), parts=["graphs", "steps"]),
    "sync": case(Settings(NGRAM, TABLE), "--no-async-scheduling", parts=["steps"]),
    "counts-async": case(Settings(EAGLE), parts=["counts"]),
    "counts-sync": case(Settings(EAGLE, form="fixed"), "--no-async-scheduling", parts=["counts"]),
    "own-table": case(Settings({"num_speculative_tokens": 2}, TABLE, {}), own=EAGLE | {TABLE_KEY: [[1, 9, 3]]}),
    "shorthand": case(Settings({"num_speculative_tokens": 2}), "--spec-method=eagle3", "--spec-model=eagle3"),
    "fixed": case(Settings(form="fixed", graph_batch_size=512), own=EAGLE | {TABLE_KEY: [[1, 9, 3]]}, parts=["graphs"]),
    "off": case(Settings(form="off", mixed_graph_tokens=2048), own=EAGLE),
    "own-sizes": case(Settings(EAGLE, graph_batch_size=512), "--max-cudagraph-capture-size=128", parts=["graphs"]),
    "no-drafter": case(Settings(tuning=True)),
    "rejected": case(Settings({"no_such_key": 1}, TABLE), own=EAGLE),
    "eagle-sync": case(Settings(EAGLE, TABLE), "--no-async-scheduling"),
    "data-parallel": case(Settings(EAGLE, TABLE), "--data-parallel-size=2"),
}


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    return prober(tmp_path_factory, "probe.py", CASES)


@both
def test_a_server_with_no_drafter_gets_ours_and_tells_the_tuner_its_address(probed, version):
    found = probed(version, "tuning")
    assert found.speculative == ["eagle3", 3]
    assert (found.boot.problem, found.boot.address.port, found.boot.address.api_key) == (None, 8123, "k")
    assert any("min_p" in warning for warning in found.boot.warnings) == (version == OLD)


@both
def test_our_keys_go_over_the_servers_own_config_and_flags(probed, version):
    found = probed(version, "own-table")
    assert (found.speculative, found.table) == (["eagle3", 2], [[1, 2, 2], [3, 4, 1], [5, 256, 0]])
    assert found.boot.own_table.to_json() == [[1, 9, 3]]
    assert probed(version, "shorthand").speculative == ["eagle3", 2]


@both
def test_the_baselines_have_no_table(probed, version):
    assert (probed(version, "fixed").speculative, probed(version, "fixed").table) == (["eagle3", 3], None)
    assert probed(version, "off").speculative is None


@both
def test_tuning_stops_at_once_without_a_drafter(probed, version):
    assert probed(version, "no-drafter", raises=True).boot.problem.reason == "NoDrafter"


@both
def test_a_server_whose_vllm_rejects_our_keys_serves_as_it_was_configured(probed, version):
    found = probed(version, "rejected")
    assert (found.speculative, found.table, found.boot.problem.reason) == (["eagle3", 3], None, "ConfigRejected")
    assert "no_such_key" in found.boot.problem.message


@pytest.mark.parametrize(("name", "reason"), [("eagle-sync", "TableIgnored"), ("data-parallel", "DataParallel")])
def test_0_31_is_left_alone_where_only_0_35_follows_a_table(probed, name, reason):
    old, new = probed(OLD, name), probed(NEW, name)
    assert (old.speculative, old.boot.problem.reason) == (None, reason)
    assert (new.speculative, new.boot.problem) == (["eagle3", 3], None)


@both
@pytest.mark.parametrize(("name", "scheduler"), [("serving", "AsyncScheduler"), ("sync", "Scheduler")])
def test_the_scheduler_follows_the_table_and_then_a_live_change(probed, version, name, scheduler):
    found = probed(version, name)
    assert found.scheduler == scheduler
    assert (found.lengths, found.switched) == ([[3], [1], [0]], [2])


@both
def test_each_position_is_counted_against_the_drafts_that_reached_it(probed, version):
    found = probed(version, "serving")
    reached = [sum(length > position for length in found.guesses) for position in range(3)]
    assert reached[0] > reached[1] > reached[2] > 0
    assert found.report["counts"]["verified"] == reached
    assert found.report["counts"]["accepted"] == [reached[0], 0, 0]
    assert found.report["engine"]["vllmVersion"] == version


scheduling = pytest.mark.parametrize("name", ["counts-async", "counts-sync"])


@both
@scheduling
def test_the_plugin_counts_the_tokens_that_clients_get(probed, version, name):
    found = probed(version, name).counts
    assert found["short"]["sent"] == 40 * 16
    assert {kind: each["tokens"] for kind, each in found.items()} == {kind: found[kind]["sent"] for kind in found}


@both
@scheduling
def test_guesses_past_a_stop_are_misses(probed, version, name):
    found = probed(version, name).counts["stopped"]
    assert (found["sent"], found["accepted"], found["verified"]) == (80, [0, 0, 0], [found["decodes"]] * 3)
    assert found["decodes"] == (80 if name == "counts-async" else 40)  # A finished request runs one more step.


@both
@scheduling
def test_guesses_that_a_grammar_trims_are_misses(probed, version, name):
    found = probed(version, name).counts["grammar"]
    rates = [hits / tries for hits, tries in zip(found["accepted"], found["verified"], strict=True)]
    assert rates == pytest.approx([2 / 3, 1 / 3, 1 / 3], abs=0.01)


def test_a_table_crashes_0_31s_drafter_graphs_unless_the_plugin_is_there(probed):
    assert probed(OLD, "no-plugin").graphs["drafter"] in ("ZeroDivisionError", "AssertionError")
    assert probed(OLD, "serving").graphs["drafter"] == {"1": 256}
    assert probed(NEW, "no-plugin").graphs["drafter"] == {"1": 256}


@both
def test_tuning_has_graphs_for_every_length_past_the_default_limit(probed, version):
    target = probed(version, "tuning").graphs["target"]
    assert target.keys() == {"1", "2", "3", "4"}
    assert set(target.values()) == {256}


@both
def test_serving_has_graphs_for_a_length_that_its_table_does_not_use_yet(probed, version):
    assert "3" not in probed(version, "no-plugin").graphs["target"]
    assert probed(version, "serving").graphs["target"]["3"] >= 64


@both
def test_the_fixed_baseline_gets_the_same_graph_limit(probed, version):
    assert probed(version, "no-plugin-fixed").graphs["target"] == {"4": 128}
    assert probed(version, "fixed").graphs["target"] == {"4": 256}


@both
def test_a_servers_own_graph_sizes_stand(probed, version):
    found = probed(version, "own-sizes")
    assert (found.boot.problem, found.boot.compilation) == (None, {})
    assert max(found.graphs["target"].values()) == 128
