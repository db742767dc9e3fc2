"""A few calls of each kernel, small enough for compute-sanitizer."""

from types import SimpleNamespace

import torch

from tilegym import ops
from tilegym.kernels.cuda import attention, fp8_gemm


def randn(*shape):
    return torch.randn(shape).bfloat16().cuda()


def main():
    for classes in (1000, 151936):
        logits, target = randn(3, classes), torch.tensor([5, -100, classes - 1]).cuda()
        ops.softmax(logits, backend="cuda")
        ops.cross_entropy(logits.requires_grad_(), target, backend="cuda").backward()
    attention.gpu_of = fp8_gemm.gpu_of = lambda q: SimpleNamespace(multiprocessors=2)  # several tasks for each block
    for features in (64, 128):
        q, k, v = randn(1, 2, 300, features), randn(1, 1, 450, features), randn(1, 1, 450, features)
        ops.attention(q, k, v, causal=True, return_lse=True, backend="cuda")
    A, B = (randn(rows, 400).to(torch.float8_e4m3fn) for rows in (300, 200))
    ops.w8a8_block_fp8_matmul(A, B, randn(300, 4), randn(2, 4), backend="cuda")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
