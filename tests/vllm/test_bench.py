"""`drafttable bench` on real vLLM, at a size that keeps it working and measures nothing."""

import json
import subprocess

from hack.demo.kubectl import DEMO
from hack.demo.local import vllm_command
from tests.serving import DRAFTTABLE, free_port

PROFILE = {
    "batchSizes": [1, 4],
    "stepMs": {"0": [150, 300], "1": [170, 360], "2": [180, 420], "3": [190, 480]},
    "acceptance": [0.9, 0.8, 0.7],
}


def test_policies_take_turns_on_one_boot_and_a_plain_boot_speculates_alike(tmp_path):
    out, profile = tmp_path / "out.json", tmp_path / "profile.json"
    profile.write_text(json.dumps(PROFILE))
    flags = [
        *(f"--out={out}", f"--profile={profile}", f"--prompts={DEMO / 'prompts.jsonl'}", "--temperature=0"),
        *("--policies=drafttable,fixed0,fixed-plain,adaptive", "--loads=2", "--max-tokens=24"),
        *("--repeats=1", "--seconds=3", "--warm-up=1"),
    ]
    subprocess.run([*DRAFTTABLE, "bench", *flags, "--", *vllm_command(free_port())], check=True, timeout=1200)

    result = json.loads(out.read_text())
    cells = {cell["policy"]: cell for cell in result["cells"]}
    assert (result["device"], result["complete"]) == ("cpu", True)
    assert list(result["loads"][0]["tokensPerSecond"]) == ["drafttable", "fixed0", "fixed3", "fixed3-plain"]
    assert [boot["purpose"] for boot in result["boots"]] == ["main", "fixed3-plain"]
    assert "CUDA graphs" in result["skipped"]["adaptive"]
    assert cells["drafttable"]["table"] == [[1, 4, 3]]
    assert cells["fixed0"]["steps"]["acceptance"] == [None] * 3
    assert cells["fixed3"]["steps"]["acceptance"][2] is not None
    assert "steps" not in cells["fixed3-plain"]
    assert cells["fixed0"]["tokensPerChunk"] < min(cells[name]["tokensPerChunk"] for name in ("fixed3", "fixed3-plain"))
