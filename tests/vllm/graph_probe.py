"""Runs on vLLM's own Python: which graphs its real managers plan for a boot, and which steps they then find one for.

    python graph_probe.py FOLDER

It reads and writes FOLDER as probe.py does. Nothing is captured.
"""

import pickle
import sys
from pathlib import Path

import probe
import torch
from vllm import ModelRegistry
from vllm.config import CUDAGraphMode
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.v1.worker.gpu import cudagraph_utils

from drafttable.formats import to_data
from drafttable_vllm import facts


def manager(config, width, mode):
    more = {}
    if by_length := getattr(config, "get_decode_cudagraph_query_lens", None):  # Since 0.34.
        if width == 1 < config.num_speculative_tokens:
            more["decode_request_sizes"] = config.get_draft_decode_cudagraph_request_sizes()
        width = by_length(width)
    made = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, width, **more)
    made._graphs_captured = True
    return made


def reach(made, width):
    """The batch size up to which every step of this width is dispatched to a full graph."""
    sizes = range(1, made.max_num_reqs + 1)
    missed = (size for size in sizes if made.dispatch(size, size * width, width, 0).cg_mode != CUDAGraphMode.FULL)
    return next(missed, made.max_num_reqs + 1) - 1


def findings(folder, case, args):
    config = pickle.loads(pickle.dumps(probe.engine_config(folder, case, args)))
    config.__post_init__()  # As the engine's process does, after it has received the config.
    longest = config.num_speculative_tokens
    target = manager(config, longest + 1, config.compilation_config.cudagraph_mode)
    mixed = target._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
    scheduler = probe.make_scheduler(config)
    found = {
        "count": sum(map(len, target._capture_descs.values())),
        "reach": {length: size for length in range(longest + 1) if (size := reach(target, length + 1))},
        "mixed_tokens": max((graph.num_tokens for graph in mixed), default=None),
        "engine": to_data(facts.describe(scheduler, "0", [])),
        "admitted": scheduler.max_num_active_reqs,
    }
    if longest > 1:
        found["drafter_reach"] = reach(manager(config, 1, CUDAGraphMode.FULL_DECODE_ONLY), 1)
    return found


if __name__ == "__main__":
    ModelRegistry.register_model("GptOssForCausalLM", GptOssForCausalLM)
    probe.main(Path(sys.argv[1]), findings)
