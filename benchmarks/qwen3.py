"""The whole benchmark on a GPU, on Qwen3's shapes with an EAGLE-3 drafter. Nothing is downloaded.

The weights are random and acceptance is synthetic, so step times are real and the answers mean nothing.
Further arguments go to `drafttable bench`, and those after `--` to vLLM.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from drafttable_cli.main import main as drafttable

KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "8b": (36, 4096, 12288, 32, 8),
    "14b": (40, 5120, 17408, 40, 8),
    "32b": (64, 5120, 25600, 64, 8),
    "tiny": (8, 64, 128, 2, 1),  # No real model: it lets a CPU try the same command.
}
ACCEPTANCE = [0.66, 0.40, 0.23]
MOST_REQUESTS = 256


def write_models(size: str, folder: Path) -> tuple[Path, Path]:
    vocabulary, head_size = (1024, 32) if size == "tiny" else (151936, 128)
    shared = dict(zip(KEYS, SHAPES[size], strict=True)) | {
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "bos_token_id": vocabulary - 2,
        "eos_token_id": vocabulary - 1,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    drafter = {"num_hidden_layers": 1, "draft_vocab_size": min(vocabulary, 32000)}
    target_path, drafter_path = folder / f"qwen3-{size}", folder / f"qwen3-{size}-eagle3"
    for path, config in (
        (target_path, {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}),
        (drafter_path, {"architectures": ["Eagle3LlamaForCausalLM"], "model_type": "llama", **drafter}),
    ):
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(shared | config, indent=2))
    return target_path, drafter_path


def drafter_config(drafter: Path) -> dict[str, object]:
    return {
        "method": "eagle3",
        "model": str(drafter),
        "num_speculative_tokens": len(ACCEPTANCE),
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": ACCEPTANCE,
    }


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--vllm", default="vllm", help="the program to run (default: vllm)")
    parser.add_argument("--models", type=Path, default=Path(".cache/shapes"), help="where to write the configs")
    args, for_bench = parser.parse_known_args(arguments[:split])
    target, drafter = write_models(args.size, args.models)
    speculative = drafter_config(drafter)
    bench = ["bench", "--scenarios=all", "--rounds=3", "--seconds=10", "--temperature=0", *for_bench]
    server = [args.vllm, "serve", str(target), "--host=127.0.0.1", "--load-format=dummy", "--skip-tokenizer-init"]
    limits = ["--max-model-len=4096", f"--max-num-seqs={MOST_REQUESTS}"]
    drafttable([*bench, f"--speculative={json.dumps(speculative)}", "--", *server, *limits, *arguments[split + 1 :]])


if __name__ == "__main__":
    main(sys.argv[1:])
