"""The ops that are bound by memory."""

from torch import Tensor

from tilegym.cases.case import DTYPE, Case, normal


def rms_norm(rows: int, width: int) -> Case:
    return Case(
        "rms_norm", f"{rows}x{width}", lambda: (normal(rows, width), (width,), normal(width), 1e-6), 2 * rows * width
    )


def add_rms_norm(rows: int, width: int) -> Case:
    return Case(
        "add_rms_norm", f"{rows}x{width}", lambda: (*normal(2, rows, width), normal(width), 1e-6), 4 * rows * width
    )


def softmax(rows: int, width: int) -> Case:
    return Case("softmax", f"{rows}x{width}", lambda: (normal(rows, width),), 2 * rows * width)


def swiglu(rows: int, width: int) -> Case:
    return Case("gated_activation", f"{rows}x{width}", lambda: tuple(normal(2, rows, width)), 3 * rows * width)


def rope(batch: int, tokens: int, heads: int, kv_heads: int, features: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        q, k = (normal(batch, tokens, count, features).transpose(1, 2) for count in (heads, kv_heads))
        angles = normal(1, tokens, features // 2, std=3).float().repeat(1, 1, 2)
        return q, k, angles.cos().to(DTYPE), angles.sin().to(DTYPE)

    elements = 2 * tokens * features * (batch * (heads + kv_heads) + 1)
    return Case("rope", f"b{batch}-s{tokens}-h{heads}+{kv_heads}-d{features}", make, elements, results=2)


CASES = (
    rms_norm(16384, 3584),
    rms_norm(262144, 128),
    add_rms_norm(16384, 3584),
    softmax(16384, 4096),
    softmax(4096, 32768),
    softmax(1024, 151936),
    rope(8, 2048, 28, 4, 128),
    swiglu(8192, 18944),
    rms_norm(16384, 3584).in_training(0, 2, traffic=5 / 2),
    rms_norm(262144, 128).in_training(0, 2, traffic=5 / 2),
    rope(8, 2048, 28, 4, 128).in_training(0, 1, traffic=2),
    swiglu(8192, 18944).in_training(0, 1, traffic=8 / 3),
)
