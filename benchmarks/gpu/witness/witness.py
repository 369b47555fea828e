"""A vLLM plugin that writes down what an engine with one device does. It shares no code with DraftTable's.

WITNESS_LOG names a file of JSON lines. The first has the engine's graphs and KV cache. Each other line is one step:

    length, requests, prefill_tokens, tokens   the length drafted, the batch size, and the tokens read and sampled
    interval_ms, waited_ms                     the time since the last output, and the part spent fetching this one
    launch_ms                                  the time that the host took to launch the step
    device_ms                                  from the end of the last step's work on the GPU to the end of its own
    missed                                     the graph managers that had no full graph for a step that only decodes
"""

import functools
import json
import os
import time
from collections import deque
from pathlib import Path

import torch

MANAGERS = {"prefill_cudagraph_manager": "drafter, first pass", "decode_cudagraph_manager": "drafter, later passes"}


def wrap(owner, name, hook):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))


class Witness:
    def __init__(self, path):
        self.path, self.log = path, None
        self.launched, self.ended = deque(), deque()
        self.output_at, self.waited_ms, self.last_event = None, 0, None

    def meet(self, executor):
        runner = executor.driver_worker.worker.model_runner
        drafters = {name: getattr(runner.speculator, attribute, None) for attribute, name in MANAGERS.items()}
        managers = {name: each for name, each in {"target": runner.cudagraph_manager, **drafters}.items() if each}
        for name, manager in managers.items():
            wrap(manager, "dispatch", functools.partial(self.dispatch, name))
        graphs = {
            name: {mode.name: len(shapes) for mode, shapes in manager._capture_descs.items()}
            for name, manager in managers.items()
        }
        self.log = self.path.open("w", buffering=1)
        self.write({"graphs": graphs, "kv_cache_tokens": executor.vllm_config.cache_config.kv_cache_size_tokens})

    def dispatch(self, name, original, *args, **kwargs):
        shape = original(*args, **kwargs)
        if self.launched and shape.cg_mode.name != "FULL" and self.launched[-1]["is_uniform"]:
            self.launched[-1]["missed"].append(name)
        return shape

    def execute_model(self, original, executor, step, *args, **kwargs):
        if not self.log:
            self.meet(executor)
        tokens, guesses = step.num_scheduled_tokens, sum(map(len, step.scheduled_spec_decode_tokens.values()))
        prefill_tokens = step.total_num_scheduled_tokens - len(tokens) - guesses + len(step.scheduled_new_reqs)
        self.launched.append(
            {
                "length": step.num_spec_tokens_to_schedule,
                "requests": len(tokens),
                "prefill_tokens": prefill_tokens,
                "is_uniform": not prefill_tokens and len(set(tokens.values())) == 1,
                "launch_ms": 0,
                "missed": [],
            }
        )
        return self.launch(original, executor, step, *args, **kwargs)

    def launch(self, original, *args, **kwargs):
        started = time.perf_counter()
        result = original(*args, **kwargs)
        if self.launched:
            self.launched[-1]["launch_ms"] += 1000 * (time.perf_counter() - started)
            if torch.cuda.is_available():
                self.launched[-1]["event"] = event = torch.cuda.Event(enable_timing=True)
                event.record()
        return result

    def fetch(self, original, *args, **kwargs):
        started = time.perf_counter()
        result = original(*args, **kwargs)
        self.waited_ms += 1000 * (time.perf_counter() - started)
        return result

    def update_from_output(self, original, scheduler, step, output, *args, **kwargs):
        now = time.perf_counter()
        row = self.launched.popleft()
        row["tokens"] = sum(map(len, output.sampled_token_ids or ()))
        row["interval_ms"], row["waited_ms"] = 1000 * (now - (self.output_at or now)), self.waited_ms
        self.output_at, self.waited_ms = now, 0
        self.ended.append(row)
        # The drafter goes on after the output has left, so a step's work on the GPU may not be over yet.
        while self.ended and ("event" not in self.ended[0] or self.ended[0]["event"].query()):
            self.write_step(self.ended.popleft())
        return original(scheduler, step, output, *args, **kwargs)

    def write_step(self, row):
        event = row.pop("event", None)
        row["device_ms"] = self.last_event.elapsed_time(event) if self.last_event and event else None
        self.last_event = event
        del row["is_uniform"]
        self.write({key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()})

    def write(self, entry):
        print(json.dumps(entry), file=self.log)


@functools.cache  # vLLM may load a plugin more than once.
def register():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor.uniproc_executor import AsyncOutputFuture, UniProcExecutor

    witness = Witness(Path(os.environ["WITNESS_LOG"]))
    wrap(UniProcExecutor, "execute_model", witness.execute_model)
    wrap(UniProcExecutor, "sample_tokens", witness.launch)
    wrap(AsyncOutputFuture, "result", witness.fetch)
    wrap(Scheduler, "update_from_output", witness.update_from_output)
