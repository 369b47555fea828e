"""`drafttable tune` with verification, then `drafttable serve`, on real vLLM 0.31 on the CPU.

A CPU is slow and noisy, so any verdict may come out. Only counters and shapes are asserted.
"""

import json
import os
import subprocess

import pytest

from drafttable.profile import Profile
from drafttable.table import Table
from drafttable.verdict import OPTIONS
from hack.demo.local import DRAFTTABLE, free_port, serving
from hack.demo.traffic import REPETITIVE, Traffic, samples, total
from tests.serving import until
from tests.support import ROOT

ENV = os.environ | {"VLLM_VERSION": "0.31.0"}
DRAFTER = json.dumps({"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4, "num_speculative_tokens": 2})
SECRET = "lighthouse keeper"


def server(port):
    """It has no drafter of its own, so every draft is the plugin's doing."""
    flags = """HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name=smol --dtype=float32 --enforce-eager
        --compilation-config={"custom_ops":["none"]} --max-model-len=1024 --max-num-seqs=2 --block-size=32
        --kv-cache-memory-bytes=268435456 --host=127.0.0.1"""
    return [str(ROOT / "hack/cpu-vllm/vllm"), "serve", *flags.split(), f"--port={port}"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    prompts = [{"messages": each["messages"]} for each in REPETITIVE[:2]] + [{"prompt": "far too long " * 500}]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    flags = [f"--prompts={folder / 'prompts.jsonl'}", f"--speculative={DRAFTER}", "--temperature=0", "--max-tokens=32"]
    flags += ["--min-load=2", "--allow-noise"]
    command = [DRAFTTABLE, "tune", f"--out={folder}", *flags, "--", *server(free_port())]
    result = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=1500)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    return folder, Profile.from_json((folder / "profile.json").read_text(), "profile"), result


def test_one_boot_measures_every_length_and_the_acceptance(tuned):
    _, profile, _ = tuned
    assert (profile.engine.vllm_version, profile.engine.method) == ("0.31.0", "ngram")
    assert (profile.batch_sizes, profile.lengths, profile.unsafe_transitions) == ([1, 2], [0, 1, 2], [])
    assert 1 >= profile.acceptance[0] >= profile.acceptance[1] > 0.5
    assert (profile.prompts.used, profile.prompts.too_long) == (2, 1)


def test_each_option_is_verified_in_its_own_boot(tuned):
    _, profile, _ = tuned
    assert [boot.purpose for boot in profile.boots][:4] == ["Profile", *OPTIONS]
    [load] = profile.verdict.loads
    assert load.concurrency == 2
    assert all(len(load.tokens_per_second[option]) >= 4 for option in OPTIONS)


def test_the_output_warns_of_what_0_31_rejects_and_quotes_no_prompt(tuned):
    folder, _, result = tuned
    assert "rejects requests that set min_p or logit_bias" in result.stdout
    assert SECRET not in result.stdout + result.stderr + (folder / "profile.json").read_text()


def test_vllms_counters_show_the_served_table(tuned, tmp_path):
    folder, _, _ = tuned
    port = free_port()
    flags = [f"--profile={folder}", f"--speculative={DRAFTER}", "--static", "--ignore-verdict"]
    with (
        (tmp_path / "log").open("w") as log,
        serving(flags, server(port), port, env=ENV, stdout=log, stderr=log) as (url, status),
    ):
        plan = subprocess.run([DRAFTTABLE, "plan", str(folder), "--json"], capture_output=True, check=True)
        table = Table.parse(json.loads(plan.stdout)["table"])
        assert status()["table"] == table.to_json()
        with Traffic(url, REPETITIVE, concurrency=1) as traffic:
            until(lambda: traffic.answered or traffic.failures, "an answer", 300)
        page = samples(url)
    assert not traffic.failures
    drafts, guesses = (total(page, f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens"))
    assert guesses / max(drafts, 1) == pytest.approx(table.length_at(1), abs=0.4)
