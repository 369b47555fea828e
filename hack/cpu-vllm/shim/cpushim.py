"""For tests only: plain-torch stand-ins for the C++ CPU ops that vLLM's CUDA wheel lacks.

The caches have the shape (blocks, heads, block size, head size). Sliding windows are not handled.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def write_cache(key, value, key_cache, value_cache, slot_mapping, *args, **kwargs):
    tokens = (slot_mapping[: len(key)] >= 0).nonzero()[:, 0]  # negative slots are padding
    slots, block_size = slot_mapping[tokens], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[tokens]
    value_cache[slots // block_size, :, slots % block_size] = value[tokens]


def read_cache(cache, blocks, length):
    """Return one sequence's entries as (1, heads, length, head size)."""
    _, heads, block_size, head_size = cache.shape
    used = blocks[: -(-length // block_size)].long()
    return cache[used].transpose(0, 1).reshape(1, heads, -1, head_size)[:, :, :length]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    causal=True,
    **kwargs,
):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        new = end - start
        if new == 0 or length == 0:
            continue
        mask = torch.ones(new, length, dtype=torch.bool).tril(length - new) if causal and new > 1 else None
        result = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            read_cache(key_cache, blocks, length),
            read_cache(value_cache, blocks, length),
            mask,
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = result[0].transpose(0, 1)


def widen_sampler_tiles(*args):
    """Give the samplers one tile per row, as Triton's interpreter pays per tile. Affects speed only."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    for sampler in (gumbel_sample, rejection_sample):
        constants = tuple(65536 if c in (1024, 8192) else c for c in sampler.__code__.co_consts)
        sampler.__code__ = sampler.__code__.replace(co_consts=constants)


def register():
    try:
        from vllm import _cpu_ops as ops
    except ImportError:  # vLLM 0.31
        from vllm import _custom_ops as ops

    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attend
    ops.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: None
    torch.ops._C.cpu_attn_has_isa = lambda *args: False
    # The worker calls this missing op once vLLM's own CPU patches are in: the moment to patch the samplers.
    torch.ops._C.init_cpu_memory_env = widen_sampler_tiles
