"""Run by torchrun: a patched model, spread over the ranks in each given way, gets one process's loss and gradients."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from transformers.distributed import DistributedConfig

import tilegym
from tests.helpers import DEVICE, ON_GPU
from tests.transformers.lora import adapted, fused_nodes
from tests.transformers.models import assert_same, tiny_model, tokens
from tilegym import testing
from tilegym.transformers.decoders import takes_our_masks


def ddp(stock, _):
    return torch.nn.parallel.DistributedDataParallel(tilegym.patch(copy.deepcopy(stock)))


def fsdp(stock, _, head_alone=False):
    model, mesh = copy.deepcopy(stock), init_device_mesh(DEVICE, (dist.get_world_size(),))
    if not head_alone:
        tilegym.patch(model)
    for module in (*model.model.layers, *([model.lm_head] if head_alone else []), model):
        fully_shard(module, mesh=mesh)
    return tilegym.patch(model) if head_alone else model


def fsdp_then_patch(stock, folder):
    return fsdp(stock, folder, head_alone=True)


def tensor_parallel(_, folder):
    config = DistributedConfig(tp_size=dist.get_world_size())
    return tilegym.patch(transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train())


def ddp_lora(stock, folder):
    return ddp(stock, folder)


def fsdp_lora(stock, folder):
    return fsdp(stock, folder)


def compare(way, family, folder):
    """Returns the ops that ran on the kernels."""
    torch.manual_seed(0)
    stock, batch = tiny_model(family, vocab_size=96, tie_word_embeddings=False).train(), tokens(2, 9)
    stock.save_pretrained(folder)  # on the first rank
    dist.barrier()
    if has_lora := way in (ddp_lora, fsdp_lora):
        stock = adapted(stock, target_modules=r".*(self_attn|0\.mlp)\..*_proj").get_base_model()
    model = way(stock, folder)
    own = batch if way is tensor_parallel else batch.chunk(dist.get_world_size())[dist.get_rank()]
    for _ in range(2):  # the second pass meets weights that were freed and gathered anew
        model.zero_grad()
        stock.zero_grad()
        with tilegym.use_backend("cutile"), tilegym.record_calls() as calls:
            loss = model(input_ids=own, labels=own, use_cache=False).loss
        assert bool(fused_nodes(loss)) == has_lora
        loss.backward()
        stock(input_ids=batch, labels=batch).loss.backward()
    assert takes_our_masks(getattr(model, "module", model).model)
    assert_same(loss, stock(input_ids=own, labels=own).loss)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        actual, expected = ours.grad, theirs.grad
        if not theirs.requires_grad:
            assert actual is None
            continue
        if isinstance(ours, DTensor):
            layout = (ours.device_mesh, ours.placements)
            actual = (actual if actual.placements == ours.placements else actual.redistribute(*layout)).to_local()
            expected = distribute_tensor(expected, *layout, src_data_rank=None).to_local()
        assert_same(actual, expected)
    return {op for op, backend in calls if backend == "cutile"}


def check_context_parallel():
    """The tokens are sharded, so only PyTorch's attention can be right. On the CPU that has no such mode."""
    mesh, model = init_device_mesh(DEVICE, (dist.get_world_size(),)), tilegym.patch(tiny_model("llama").train())
    ids, positions, q = tokens(1, 16), torch.arange(16, device=DEVICE)[None], torch.randn(1, 2, 8, 16, device=DEVICE)
    with context_parallel(mesh, buffers=[ids, positions], buffer_seq_dims=[1, 1]):
        with pytest.raises(NotImplementedError, match="scaled_dot_product_flash_attention_for_cpu"):
            model(ids, position_ids=positions)
        for options in ({"window": 4}, {"backend": "cutile"}):
            with pytest.raises(NotImplementedError, match="context_parallel"):
                tilegym.ops.attention(q, q, q, causal=True, **options)
    assert model(ids, position_ids=positions).logits.isfinite().all()


if __name__ == "__main__":
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    if ON_GPU:
        torch.cuda.set_device(dist.get_rank())
    with contextlib.nullcontext() if ON_GPU else testing.emulate():
        if not ON_GPU:
            check_context_parallel()
        for name in sys.argv[2:]:
            for family in ("gemma2", "qwen3_moe"):
                ran = compare(globals()[name], family, f"{sys.argv[1]}/{name}-{family}")
                if dist.get_rank() == 0:
                    print("agrees:", name, family, *sorted(ran))
    dist.destroy_process_group()
