"""What a `ContinuousBatchingConfig` means to the engine."""

from typing import Any

import psutil
import torch

from tilegym.engine.layers import Decoder
from tilegym.engine.pages import PAGE
from tilegym.engine.runner import MOST_GRAPHED_ROWS, Runner
from tilegym.engine.scheduler import Limits
from tilegym.transformers.generation.obstacles import Obstacle

# They set up transformers' own cache, graphs or compiler.
_NOT_OURS = (
    *("num_sectors", "max_blocks_per_request", "cpu_offload_space", "q_padding_interval_size"),
    *("kv_padding_interval_size", "varlen_compile_config", "decode_compile_config", "default_compile_level"),
)
_ROWS = MOST_GRAPHED_ROWS // 2
_MARGIN = 0.05
_PREFIX_BYTES = 2**31
_SHARE_OF_FREE_MEMORY = {"cuda": 0.8, "cpu": 0.5}  # the rest is for a step's own tensors


def check_settings(settings: Any, decoder: Decoder) -> None:
    for name in _NOT_OURS:
        if getattr(settings, name, None):
            raise Obstacle(f"the engine does not take {name}", f"leave out {name}")
    if settings.scheduler_type != "fifo":
        raise Obstacle(f"the engine has no {settings.scheduler_type!r} scheduler", "leave out scheduler_type")
    if decoder.has_open_prefix:
        raise Obstacle("the tokens of a prompt may see ahead", "call generate")
    if decoder.rope_scaling:
        raise Obstacle(f"requests that share a step would share their {decoder.rope_scaling} RoPE", "call generate")


def configure(runner: Runner, settings: Any) -> Limits:
    """Set the runner's graphs and the limits of its pools, and return the scheduler's."""
    memory, tokens = runner.memory, settings.max_batch_tokens or runner.step_tokens
    rows = min(settings.max_requests_per_batch or _ROWS, tokens)
    if settings.use_cuda_graph is not None and runner.device.type == "cuda":
        runner.graphs_chunks, runner.graphs_decodes = settings.cuda_graph_booleans
    budget = (settings.max_memory_percent or _SHARE_OF_FREE_MEMORY[runner.device.type]) * _free_bytes(runner.device)
    for slots in memory.slot_pools:
        slots.limit = rows = max(min(rows, int(budget / 2 / slots.block_bytes)), 1)
        budget -= rows * slots.block_bytes
    for pool in memory.page_pools:
        if settings.num_blocks is None:
            pages = int(budget / sum(each.block_bytes for each in memory.page_pools))
        else:
            pages = -(-settings.num_blocks * getattr(settings, "page_size", settings.block_size) // PAGE)
        pool.limit = pool.reserved + pages
    margin = _MARGIN if settings.safety_margin is None else settings.safety_margin
    prefixes = min(int(budget / 8), _PREFIX_BYTES)
    return Limits(
        rows, tokens, settings.allow_block_sharing, settings.use_async_batching is not False, margin, prefixes
    )


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
