"""Lets vLLM's own graph managers capture and replay, with a recorded Python call in place of a CUDA graph."""

import contextlib
from types import SimpleNamespace

import torch

from .patching import wrap


class Graph:
    """Like a CUDA graph, it keeps the tensors and the Python values that it was captured with."""

    recording = None

    @contextlib.contextmanager
    def record(self, *args, **kwargs):
        Graph.recording = self
        try:
            yield
        finally:
            Graph.recording = None


def install():
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder
    from vllm.v1.worker.cpu_worker import CPUWorker
    from vllm.v1.worker.gpu import cudagraph_utils
    from vllm.v1.worker.workspace import init_workspace_manager

    CPUAttentionMetadataBuilder._cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.record
    cudagraph_utils.graph_capture = lambda *args, **kwargs: contextlib.nullcontext(SimpleNamespace(stream=None))

    @wrap(cudagraph_utils.CudaGraphManager, "capture")
    def capture(original, manager, create_forward, *args, **kwargs):
        return original(manager, lambda *args, **kwargs: _recorded(create_forward(*args, **kwargs)), *args, **kwargs)

    @wrap(CPUWorker, "compile_or_warm_up_model")
    def warm_up(original, worker):
        if not worker.model_config.enforce_eager:
            init_workspace_manager(worker.device)
            worker.model_runner.capture_model()
        worker.vllm_config.kernel_config.enable_jit_warmup = False  # It rejects interpreted kernels.
        return original(worker)


def managers(runner):
    """The runner's graph managers, by name."""
    found = {"target": runner.cudagraph_manager}
    for part in ("prefill", "decode"):
        found[f"drafter-{part}"] = getattr(runner.speculator, f"{part}_cudagraph_manager", None)
    return {name: manager for name, manager in found.items() if manager is not None}


def _recorded(forward):
    def run(mode):
        if Graph.recording:
            Graph.recording.replay = torch.inference_mode()(lambda: forward(mode))
        forward(mode)

    return run
