"""Runs on vLLM's own Python: its engine core and in-process worker, with prefills that are slow to launch.

    python slow_launch.py MODEL SPECULATIVE_CONFIG SECONDS

Prints the steps as the plugin booked them.
"""

import json
import sys
import time

from vllm import LLM, SamplingParams

from drafttable_vllm.timer import Inferred

STEPS_PER_REQUEST = 6


def main(model, speculative, launch_s):
    engine = LLM(
        model,
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        max_model_len=512,
        max_num_seqs=8,
        block_size=32,
        kv_cache_memory_bytes=1 << 24,
        speculative_config=speculative,
    ).llm_engine
    core = engine.engine_core.engine_core
    worker, steps = core.model_executor.driver_worker.worker, []
    launch = worker.execute_model

    def slow_launch(step):
        time.sleep(launch_s * bool(step.scheduled_new_reqs))
        return launch(step)

    worker.execute_model = slow_launch
    core.scheduler._drafttable.counter.timer.record = steps.append
    for name in "ab":
        engine.add_request(name, {"prompt_token_ids": [5] * 8}, SamplingParams(max_tokens=100, ignore_eos=True))
        for _ in range(STEPS_PER_REQUEST):
            engine.step()
    print(json.dumps([[prefill_tokens, ms, isinstance(ms, Inferred)] for _, _, prefill_tokens, _, ms in steps]))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), float(sys.argv[3]))
