"""A few calls of each kernel, small enough for compute-sanitizer."""

from types import SimpleNamespace

import torch

from tilegym import ops
from tilegym.kernels.cuda import attention, attention_backward, fp8_gemm
from tilegym.testing.quantized import random_weight


def randn(*shape):
    return torch.randn(shape).bfloat16().cuda()


def main():
    for classes in (1000, 151936):
        logits, target = randn(3, classes), torch.tensor([5, -100, classes - 1]).cuda()
        ops.softmax(logits, backend="cuda")
        ops.cross_entropy(logits.requires_grad_(), target, backend="cuda").backward()
        delays = torch.empty(logits.shape).exponential_().cuda()
        ops.choose_tokens(logits.detach(), backend="cuda")
        for options in ({}, {"top_k": 20, "top_p": 0.8}):
            ops.choose_tokens(logits.detach(), delays, **options, backend="cuda")
    ops.choose_tokens(randn(1, 1000), delays[:1, :1000], top_p=0.8, backend="cuda")
    attention.gpu_of = fp8_gemm.gpu_of = lambda q: SimpleNamespace(multiprocessors=2)  # several tasks for each block
    attention_backward.gpu_of = attention.gpu_of
    for features in (64, 96, 128, 256):
        q, k, v = (randn(1, *shape, features).requires_grad_() for shape in ((2, 300), (1, 450), (1, 450)))
        ops.attention(q, k, v, causal=True, return_lse=True, backend="cuda")[0].sum().backward()
    A, B = (randn(rows, 400).to(torch.float8_e4m3fn) for rows in (300, 200))
    ops.w8a8_block_fp8_matmul(A, B, randn(300, 4), randn(2, 4), backend="cuda")
    terms = {"bias": randn(200), "residual": randn(300, 200)}
    ops.w8a8_block_fp8_matmul(A, B, randn(300, 1), randn(200, 1), (1, 400), torch.bfloat16, **terms, backend="cuda")
    ops.w8a8_gated_matmul(A, B, B, randn(300, 4), randn(2, 4), randn(2, 4), backend="cuda")
    ops.matmul(A, B[:192].T, backend="cuda")
    w = random_weight("uint4-zeros", 70, 5376, device="cuda")
    ops.quantized_linear(randn(1, 5376), w, norm_weight=randn(5376), backend="cuda")
    ops.quantized_linear(randn(1, 5376), w, norm_weight=randn(5376), fp8_group=5376, backend="cuda")
    ops.quantized_gated_linear(randn(11, 5376), w, w, backend="cuda")
    for rows, columns in ((300, 70), (500, 17000)):  # a split K; and shared unpacking, over several tiles
        x, w = randn(rows, 544).requires_grad_(), random_weight("codebook4-nested", columns, 544, device="cuda")
        ops.quantized_linear(x, w, randn(columns), residual=randn(rows, columns), backend="cuda").sum().backward()
    w1, w2 = (random_weight("codebook4", 2, *shape, device="cuda") for shape in ((64, 96), (96, 32)))
    ops.quantized_moe(randn(30, 96), w1, w2, randn(30, 2), torch.randint(2, (30, 2)).cuda(), backend="cuda")
    ops.dequantize(w1, torch.bfloat16, backend="cuda")
    x, gains, rows = randn(1, 2056), randn(2056), randn(5000, 2056)
    ops.norm_gated_linear(x, gains, 1e-6, rows, rows, backend="cuda")
    ops.norm_gated_linear(randn(5, 2056), gains, 1e-6, rows, rows, backend="cuda")
    ops.moe_step(x, gains, 1e-6, rows[:5], randn(5, 144, 2056), randn(5, 2056, 72), 3, backend="cuda")
    heads, pages, angles = randn(1, 14, 64).split((10, 2, 2), 1), randn(2, 40, 2, 16, 64), randn(2, 1, 64)
    table, positions = torch.arange(40).int().cuda()[None], torch.tensor([600]).int().cuda()
    ops.attention_step(*heads, *pages, positions, *angles, block_table=table, backend="cuda")
    *heads, cos, sin, table = (x.repeat_interleave(3, 0) for x in (*heads, *angles, table))
    positions = positions + torch.arange(3).int().cuda()
    ops.attention_step(*heads, *pages, positions, cos, sin, block_table=table, query_length=3, backend="cuda")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
