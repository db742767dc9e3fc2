"""More ops that are bound by memory, each of which is held to a copy of as many bytes."""

from tilegym.cases.case import Case, normal


def gated_rms_norm(rows: int, width: int) -> Case:
    def make() -> tuple[object, ...]:
        return *normal(2, rows, width), normal(width), 1e-6

    return Case("gated_rms_norm", f"{rows}x{width}", make, 3 * rows * width, on_triton=False)


def layer_norm(rows: int, width: int) -> Case:
    def make() -> tuple[object, ...]:
        return normal(rows, width), -1, None, *normal(2, width), 1e-6

    return Case("layer_norm", f"{rows}x{width}", make, 2 * rows * width, on_triton=False)


def elementwise(op: str, rows: int, width: int, *arguments: object) -> Case:
    return Case(op, f"{rows}x{width}", lambda: (normal(rows, width), *arguments), 2 * rows * width, on_triton=False)


def geglu(rows: int, width: int) -> Case:
    return Case(
        "geglu", f"{rows}x{width}", lambda: (normal(rows, 2 * width), -1, "tanh"), 3 * rows * width, on_triton=False
    )


# Qwen3.5 has linear attention with heads of 128, and a vision tower of 1152 with an MLP of 4304 and a merger of 4608.
# Gemma2-9B's MLP has 14336.
CASES = (
    gated_rms_norm(262144, 128),
    layer_norm(65536, 1152),
    layer_norm(16384, 4608),
    elementwise("gelu", 16384, 4304, "tanh"),
    elementwise("gelu", 16384, 4608, "none"),
    elementwise("relu", 16384, 4096),
    elementwise("dropout", 16384, 4096, 2026, 0.1),
    geglu(8192, 14336),
    gated_rms_norm(262144, 128).in_training(0, 1, 2, traffic=8 / 3),
    layer_norm(65536, 1152).in_training(0, 3, 4, traffic=5 / 2),
    elementwise("gelu", 16384, 4304, "tanh").in_training(0, traffic=5 / 2),
    geglu(8192, 14336).in_training(0, traffic=8 / 3),
)
