"""The row ops and the norms on DTensors, over two CPU ranks. Each rank runs this file as a program."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import tilegym
from tilegym import ops

# Each takes two tensors of the same shape, and a weight.
CALLS = {
    "rms_norm": lambda x, y, w: ops.rms_norm(x, None, w, 1e-6),
    "rms_norm over two dims": lambda x, y, w: ops.rms_norm(x, x.shape[1:], None, 1e-6),
    "rms_norm with a bias and an offset": lambda x, y, w: ops.rms_norm(x, None, w, 1e-6, w, offset=1.0),
    "add_rms_norm": lambda x, y, w: ops.add_rms_norm(x, y, w, 1e-6)[0],
    "rms_norm_add": lambda x, y, w: ops.rms_norm_add(x, y, w, 1e-6),
    "gated_rms_norm": lambda x, y, w: ops.gated_rms_norm(x, y, w, 1e-6),
    "layer_norm": lambda x, y, w: ops.layer_norm(x, -1, None, w, w, 1e-6),
    "layer_norm over two dims": lambda x, y, w: ops.layer_norm(x, 1, None, None, None, 1e-6),
    "softmax": lambda x, y, w: ops.softmax(x),
    "gated_activation": lambda x, y, w: ops.gated_activation(x, y),
    "silu_and_mul": lambda x, y, w: ops.silu_and_mul(torch.cat((x, y), -1)),
    "geglu": lambda x, y, w: ops.geglu(torch.cat((x, y), -1)),
    "gelu": lambda x, y, w: ops.gelu(x),
    "relu": lambda x, y, w: ops.relu(x),
    "dropout": lambda x, y, w: ops.dropout(x, 3),
}


def compare(name, actual, leaves, expected, whole_leaves):
    incoming = torch.randn(expected.shape)
    ours, theirs = (
        [out, *torch.autograd.grad(out, inputs, incoming, allow_unused=True)]
        for out, inputs in ((actual.full_tensor(), leaves), (expected, whole_leaves))
    )
    ours[1:] = [None if gradient is None else gradient.full_tensor() for gradient in ours[1:]]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=lambda problem: f"{name}: {problem}")


def spread(x, mesh, dim=None):
    return distribute_tensor(x.detach(), mesh, None if dim is None else [Shard(dim)]).requires_grad_()


def compare_ops(mesh, shape, dim):
    whole = [torch.randn(size, requires_grad=True) for size in (shape, shape, shape[-1])]
    leaves = [spread(whole[0], mesh, dim), spread(whole[1], mesh, dim), spread(whole[2], mesh)]
    for name, call in CALLS.items():
        compare(f"{name} of {shape} along {dim}", call(*leaves), leaves, call(*whole), whole)


def norms():
    """Pairs of ours and a stock one."""
    yield tilegym.nn.RMSNorm(64), torch.nn.RMSNorm(64, 1e-6)
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "pad_token_id": 0}
    for family in ("llama", "gemma2"):
        stock = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
        yield tilegym.patch(copy.deepcopy(stock)).norm, stock.norm


def compare_norms(mesh):
    x = torch.randn(2, 8, 64, requires_grad=True)
    for ours, stock in norms():
        ours.weight.data.copy_(stock.weight.data.normal_())
        with tilegym.record_calls() as calls:
            out = distribute_module(ours, mesh)(leaf := spread(x, mesh, 2))
        assert ("rms_norm", "pytorch") in calls
        assert out.placements == (Shard(2),)
        compare(type(stock).__name__, out, [leaf, ours.weight], stock(x), [x, stock.weight])


def test_shards_give_the_results_and_gradients_of_the_whole():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "tests.test_dtensors"]
    environment, root = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    ranks = init_device_mesh("cpu", (2,))
    compare_norms(ranks)
    compare_ops(ranks, (2, 8, 64), 2)
    for sharded in range(3):
        compare_ops(ranks, (3, 7, 33), sharded)
    dist.destroy_process_group()
