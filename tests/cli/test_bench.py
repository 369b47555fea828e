"""The benchmark's plan, arithmetic and file, with no server."""

import asyncio
import json
import statistics
from collections import Counter
from itertools import groupby, pairwise
from xml.etree import ElementTree

import pytest

from drafttable.formats import Counts, Report, Timing
from drafttable.graphs import boot_table
from drafttable.profile import Sampling
from drafttable.rundir import RunDir
from drafttable.table import Table
from drafttable_cli.bench import lineup, meters
from drafttable_cli.bench.compare import Results
from drafttable_cli.bench.export import export
from drafttable_cli.bench.plots import plots
from drafttable_cli.bench.record import KINDS, Cell, Generator, Record, Setup
from drafttable_cli.bench.scenarios import Phase, loads_of, mistuned_table, scenarios
from drafttable_cli.bench.schedule import pending
from drafttable_cli.bench.steering import Since
from drafttable_cli.bench.store import dump, read_record
from drafttable_cli.bench.summary import summary
from drafttable_cli.bench.targets import checks, generator_was_limit, targets
from drafttable_cli.bench.traffic import Exchange, Traffic, lengthened
from drafttable_tuner.client import Client
from drafttable_tuner.workload import Workload
from tests.cli.running import refusal
from tests.support import PROFILES, engine, profile

PROFILE = profile()
IDLE = Generator(cpu_share=0.1, lag_ms=1, lag_p99_ms=2, chunks_per_second=100)


def gpu(top=264):
    everything = boot_table(Table.constant(3, top), dict.fromkeys(range(4), top), top)
    return engine(max_batch_size=top, has_graphs=True, boot_table=everything, mixed_graph_tokens=512)


def record(cells=(), **setup):
    return Record(
        setup=Setup(command="c", **setup), started_at="now", host="h", engine=gpu(), profile=PROFILE, cells=list(cells)
    )


def cell(scenario, policy, repeat, rate, start=0, **more):
    facts = {"tokens_per_second": rate, "tokens_per_chunk": 1, "seconds": 1, "generator": IDLE}
    return Cell(scenario=scenario, policy=policy, repeat=repeat, start=start, **facts | more)


def measured(rates):
    """From {scenario: {policy: mean}}, with three repeats that spread over 1%."""
    return record(
        cell(scenario, policy, repeat, mean * share, start=repeat)
        for scenario, means in rates.items()
        for policy, mean in means.items()
        for repeat, share in enumerate((0.995, 1, 1.005))
    )


def finding(findings, words):
    return next(each for each in findings if words in each.name)


def test_every_policy_takes_a_turn_before_any_takes_its_next():
    turns = pending(record(policies=["main"], loads=[1, 8]))
    groups = [[t.entrant.name for t in each] for _, each in groupby(turns, lambda t: (t.repeat, t.scenario.name))]
    assert len(groups) == 6
    assert {frozenset(each) for each in groups} == {
        frozenset(
            [
                "drafttable",
                "drafttable-no-profile",
                "tuned",
                "fixed0",
                "fixed1",
                "fixed2",
                "fixed3",
                "documented",
                "tabletune-table",
                "tabletune",
                "turbospec",
                "nightjar",
            ]
        )
    }
    assert len({tuple(each) for each in groups}) == 6


@pytest.mark.parametrize(("rounds", "starts"), [(1, 1), (2, 2), (3, 3)])
def test_rounds_interleave_the_boots(rounds, starts):
    turns = pending(record(policies=["fixed-plain"], rounds=rounds))
    assert [boot for boot, _ in groupby(t.entrant.boot for t in turns)] == ["main", "fixed3-plain"] * starts


def test_measured_cells_and_skipped_policies_are_not_pending():
    some = record([cell("load-4", "fixed1", 0, 9)], policies=["fixed1", "adaptive"], loads=[4], repeats=2)
    assert [(t.entrant.name, t.repeat) for t in pending(some.replace(skipped={"adaptive": "no"}))] == [("fixed1", 1)]


def test_default_loads_stop_where_a_length_would_lose_its_graphs():
    setup = Setup(command="c")
    assert loads_of(setup, gpu(264)) == [1, 4, 16, 64, 128, 256]
    assert loads_of(setup, gpu(256))[-1] == 253


def test_every_speculating_boot_has_graphs_for_the_heaviest_load():
    setup = Setup(command="c", loads=[1, 300])
    boots = {each.boot for each in lineup.entrants(setup, PROFILE, gpu())}
    settings = {boot: lineup.settings_of(boot, setup, PROFILE, gpu()) for boot in boots}
    assert {each.graph_batch_size for boot, each in settings.items() if boot != "no-speculation"} == {300}
    assert {boot for boot, each in settings.items() if each.boot_only} == {
        "no-speculation",
        "tuned-plain",
        "fixed3-plain",
    }
    assert settings["tuned-plain"].table == lineup.tuned_table(PROFILE).resized(264)
    assert [settings[boot].form for boot in ("adaptive", "adaptive-tuned")] == ["fixed", "table"]


def test_adaptive_verification_runs_only_with_graphs_and_real_acceptance():
    setup = Setup(command="c")
    assert lineup.unfair("adaptive", setup, gpu(), {}) is None
    assert "graphs" in lineup.unfair("adaptive", setup, engine(), {})
    assert "synthetic" in lineup.unfair("adaptive-tuned", setup, gpu(), {"rejection_sample_method": "synthetic"})


def test_a_mistuned_table_is_worst_at_the_load_and_still_holds_every_length():
    at_256, at_1 = mistuned_table(PROFILE, gpu(), 256), mistuned_table(PROFILE, gpu(), 1)
    assert (at_256.length_at(256), at_1.length_at(1)) == (3, 0)
    assert set(at_256.reach()) == set(at_1.reach()) == {0, 1, 2, 3}
    assert set(at_256.lengths(264)[8:]) == {3}


def test_long_prompts_fit_the_kv_cache_and_end_as_they_did():
    setup = Setup(command="c", scenarios=["long"], long_tokens=744)
    assert scenarios(setup, engine(kv_cache_tokens=5500))[0].concurrency == 5
    workload = Workload([[1, 2], [3], [4, 5, 6]], Sampling(max_tokens=8), 20, 0, [])
    assert lengthened(workload, 7).prompts[0] == [3, 4, 5, 6, 1, 1, 2]
    assert {len(each) for each in lengthened(workload, 1000).prompts} == {12}


class Instant:
    """A client whose server answers each request with one chunk, a moment later."""

    spawn, cancel = staticmethod(asyncio.ensure_future), staticmethod(Client.cancel)

    def __init__(self):
        self.sent = []

    async def stream(self, tokens, sampling, max_tokens, salt, on_tokens):
        self.sent.append((tokens, max_tokens, salt))
        await asyncio.sleep(0)
        on_tokens(max_tokens)


def offered(phase, rate=None):
    async def play():
        traffic = Traffic(client, {"usual": Workload([[n] for n in range(50)], Sampling(), 4096, 0, [])}, "s", rate)
        arrivals = traffic.begin(phase)
        for _ in range(10):
            await asyncio.sleep(0)
        await traffic.stop()
        return arrivals

    client = Instant()
    return asyncio.run(play()), client.sent


def test_each_cell_replays_the_same_requests_and_shares_no_prefix_cache():
    (_, first), (_, second) = offered(Phase(1, 3)), offered(Phase(1, 3))
    assert [each[:2] for each in first] == [each[:2] for each in second]
    assert len({salt for *_, salt in first + second}) == 2 * len(first) > 6


def test_arrivals_have_the_asked_rate_and_exponential_gaps():
    arrivals, _ = offered(Phase(100, pace=2), rate=5)
    gaps = [after.due_at - before.due_at for before, after in pairwise(arrivals)]
    assert len(arrivals) == 1000
    assert statistics.stdev(gaps) == pytest.approx(0.1, rel=0.1)


def test_latency_counts_from_when_a_request_was_due():
    result = meters.latency([Exchange(10, first_at=10 + n / 100, last_at=11 + n / 100, tokens=5) for n in range(101)])
    assert (result.first_token_ms.p50, result.first_token_ms.p99) == (500, 990)
    assert (result.per_token_ms.p90, result.request_ms.mean, result.requests) == (250, 1500, 101)


def report(counts, *timings):
    return Report("i", 0, gpu(), counts, timings=[Timing(*each, 0, each[-1] * 10.0, 10.0) for each in timings])


def test_steps_count_each_period_once_and_none_from_before():
    old, first, second = (1, 3, 8.0, 0.0, 50), (2, 1, 8.0, 0.0, 30), (3, 2, 4.0, 90.0, 10)
    meter = meters.StepMeter(report(Counts(50, accepted=[5], verified=[9], mixed=7, oversize=1), old))
    meter.take(report(Counts(80), old, first))
    meter.take(report(Counts(91, accepted=[8], verified=[21], mixed=17, oversize=5), first, second))
    steps = meter.steps()
    assert (steps.count, steps.mixed, steps.oversize, steps.acceptance) == (41, 10, 4, [0.25])
    assert (steps.by_length, steps.mean_batch) == ({1: 30, 2: 10}, 7)


def test_a_policy_is_not_shown_the_steps_of_the_one_before(tmp_path):
    run_dir, old, new = RunDir(tmp_path), (4, 3, 8.0, 0.0, 50), (5, 1, 8.0, 0.0, 30)
    run_dir.write_report(0, report(Counts(), old))
    fresh = Since.now(run_dir)
    run_dir.write_report(0, report(Counts(), old, new))
    assert [each.period for each in fresh.read_reports()[0].timings] == [5]


@pytest.mark.parametrize(("ours", "side"), [(100.9, "tie"), (99.1, "tie"), (101.1, "above"), (98.9, "below")])
def test_a_gap_inside_the_spread_is_a_tie(ours, side):
    results = Results(measured({"load-1": {"drafttable": ours, "nightjar": 100}}))
    assert results.ratio("load-1", "drafttable", "nightjar").side_of() == side


def test_repeats_that_agree_by_luck_do_not_decide():
    steady = [cell("long", policy, n, rate) for policy, rate in (("a", 100), ("b", 105)) for n in range(3)]
    noisy = [cell("long", policy, n, 90 + 10 * n) for policy in "cde" for n in range(3)]
    assert Results(record(steady)).ratio("long", "a", "b").side_of() == "below"
    assert Results(record(steady + noisy)).ratio("long", "a", "b").side_of() == "tie"


def test_a_policy_that_was_booted_once_is_allowed_the_noise_between_boots():
    cells = [
        cell("long", name, n, rate, start) for name, rate, start in (("a", 100, 0), ("b", 100.5, 1)) for n in (0, 1)
    ]
    assert Results(record(cells)).ratio("long", "a", "b").side_of() == "tie"


def test_one_repeat_decides_nothing():
    cells = [cell("load-1", name, 0, rate) for name, rate in (("drafttable", 1), ("fixed1", 9), ("nightjar", 9))]
    assert {each.outcome for each in targets(record(cells))} == {"one repeat", "not measured"}


@pytest.mark.parametrize(("ours", "outcome"), [(199, "met"), (196, "tie"), (190, "missed")])
def test_the_best_fixed_length_is_chosen_at_each_load_and_the_worst_load_decides(ours, outcome):
    rates = {
        "load-1": {"drafttable": 100, "fixed0": 50, "fixed3": 100},
        "load-64": {"drafttable": ours, "fixed0": 200, "fixed3": 150},
    }
    found = finding(targets(measured(rates)), "best fixed")
    assert (found.outcome, found.ratios[0].against, found.ratios[0].value) == (
        outcome,
        "fixed0",
        pytest.approx(ours / 200),
    )


def test_the_best_fixed_length_names_the_lengths_that_it_was_not_chosen_from():
    every = {"drafttable": 100} | {f"fixed{length}": 90 for length in range(4)}
    assert targets(measured({"load-1": every}))[0].name == "the best fixed length at each load"
    some = measured({"load-1": every, "load-4": {"drafttable": 100, "fixed1": 50, "fixed2": 50}})
    assert targets(some)[0].name == "the best fixed length at each load (fixed0, fixed3 not run)"


def test_a_worst_case_within_the_spread_of_a_rivals_is_not_the_best():
    each, worst = targets(measured({"load-1": {"drafttable": 99.5, "turbospec": 100}}))[2:4]
    assert (each.outcome, worst.outcome) == ("met", "tie")


def test_a_rival_can_win_a_scenario_and_still_have_the_worse_worst_case():
    run = measured({"load-1": {"drafttable": 95, "turbospec": 100}, "switch": {"drafttable": 100, "turbospec": 76}})
    each, worst = targets(run)[2:4]
    assert (each.outcome, each.ratios[0].scenario) == ("missed", "load-1")
    assert (worst.outcome, worst.ratios[0].value) == ("met", pytest.approx(95 / 76))
    assert "- `drafttable`, 1 open: 95.0% (1.0%) of turbospec." in summary(run)


def test_the_other_targets_and_checks_compare_the_right_pairs():
    rates = {
        "load-4": {"drafttable": 100, "documented": 99, "fixed3": 90, "fixed3-plain": 100},
        "load-256": {"drafttable": 100, "documented": 80, "tuned": 100, "tuned-plain": 103, "tuned-large-graphs": 110},
        "mistuned": {"drafttable": 100, "drafttable-tuned-start": 100},
    }
    findings = targets(measured(rates)) + checks(measured(rates))
    found = [finding(findings, each) for each in ("documented", "mistuned", "no plugin", "emulated", "larger graphs")]
    assert [(each.outcome, round(each.ratios[0].value, 2)) for each in found] == [
        ("reported", 1.25),
        ("met", 1),
        ("missed", 0.97),
        ("missed", 0.9),
        ("reported", 1.1),
    ]


def test_arrivals_are_judged_by_latency():
    def arrivals(policy, repeat, seconds):
        return cell("poisson", policy, repeat, 100, latency=meters.latency([Exchange(0, True, 1, seconds, 9)]))

    cells = [arrivals(policy, n, seconds) for policy, seconds in (("drafttable", 4), ("nightjar", 2)) for n in (0, 1)]
    assert Results(record(cells)).ratio("poisson", "drafttable", "nightjar").value == 0.5


@pytest.mark.parametrize("strain", [{"cpu_share": 0.9}, {"lag_ms": 30}])
def test_a_strained_generator_is_reported(strain):
    run = record([cell("load-1", "tuned", 0, 9), cell("load-256", "tuned", 0, 9, generator=IDLE.replace(**strain))])
    assert generator_was_limit(run) == ["load-256"]
    assert "may have been the limit in: 256 open" in summary(run)


def test_the_file_has_the_stable_keys_and_reads_back():
    run = measured({"load-16": {"fixed3": 200}, "load-4": {"drafttable": 200, "fixed3": 400}})
    data = json.loads(dump(run))
    assert (data["device"], data["complete"]) == ("d", False)
    assert [each["concurrency"] for each in data["loads"]] == [4, 16]
    assert data["loads"][0]["tokensPerSecond"]["drafttable"] == pytest.approx([199, 200, 201])
    assert export(read_record(dump(run), "file")) == export(run)


def test_a_plot_has_a_whisker_for_each_policy_at_each_load():
    run = measured({load: {"drafttable": 90, "fixed1": 50, "fixed3": 100} for load in ("load-1", "load-4")})
    [(name, text)] = plots(run).items()
    dots = ElementTree.fromstring(text).findall(".//{*}circle")
    assert name == "loads.svg"
    assert Counter(each.get("cy") for each in dots) == {"33.33%": 2, "40.0%": 2}  # 100 and 90, on an axis to 150.


def test_all_scenarios_are_offered():
    assert {each.kind for each in scenarios(Setup(command="c", scenarios=list(KINDS)), gpu())} == set(KINDS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--loads=1,x"], "--loads: 'x' is not a number"),
        (["--loads=0"], "--loads: '0' is not a number"),
        (["--loads="], "--loads: is empty"),
        (["--loads=99999"], "loads[0]"),
        (["--scenarios=steady"], "no scenario is called 'steady'"),
        (["--policies=drafttable,best"], "no policy is called 'best'"),
        (["--rounds=4"], "--rounds"),
        (["--seconds=nan"], "seconds"),
        (["--prompts=missing.jsonl"], "missing.jsonl"),
        ([f"--profile={PROFILES / 'a10g-eagle3.json'}"], "cannot run 'no-such-vllm'"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_file(tmp_path, flags, cause):
    assert cause in refusal("bench", "--out", tmp_path / "out.json", *flags, "--", "no-such-vllm")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "not JSON"),
        ('{"batchSizes": [1]}', "not a result of `drafttable bench`"),
        (dump(record(repeats=7)), "other settings (command, "),
        (dump(record()).replace('"version": 1', '"version": 2', 1), "upgrade DraftTable"),
    ],
    ids=["text", "other JSON", "other settings", "newer"],
)
def test_a_file_that_this_run_did_not_write_is_left_alone(tmp_path, content, cause):
    out = tmp_path / "out.json"
    out.write_text(content)
    assert cause in refusal("bench", "--out", out, "--", "no-such-vllm")
    assert out.read_text() == content
