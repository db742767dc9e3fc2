"""The mHC ops on four streams of DeepSeek-V2-Lite's width."""

from typing import Any

from tilegym.cases.case import Case, normal

STREAMS = 4
COEFFICIENTS = 2 * STREAMS + STREAMS**2


def coefficients(tokens: int, width: int) -> Case:
    depth = STREAMS * width
    return Case(
        "mhc_gemm_rms_scale",
        f"{tokens}x{STREAMS}x{width}",
        lambda: (
            *(normal(tokens, depth), normal(depth, COEFFICIENTS, std=depth**-0.5)),
            *(STREAMS, 0.5, 0.5, 0.5, normal(COEFFICIENTS)),
        ),
        tokens * (depth + COEFFICIENTS + 2) + (depth + 1) * COEFFICIENTS,
        2 * tokens * depth * COEFFICIENTS,
        results=2,
        on_triton=False,
    )


def sinkhorn(tokens: int) -> Case:
    return Case(
        "mhc_sinkhorn",
        f"{tokens}x{STREAMS}",
        lambda: (normal(tokens, COEFFICIENTS), STREAMS),
        2 * tokens * COEFFICIENTS,
        options={"inplace": False},
        on_triton=False,
    )


def residual(tokens: int, width: int) -> Case:
    return Case(
        "mhc_apply_residual",
        f"{tokens}x{STREAMS}x{width}",
        lambda: (normal(tokens, STREAMS * width), normal(tokens, width), normal(tokens, COEFFICIENTS), STREAMS),
        tokens * ((2 * STREAMS + 1) * width + COEFFICIENTS),
        on_triton=False,
    )


def learned_coefficients(tokens: int, width: int) -> Case:
    case = coefficients(tokens, width)

    def make() -> tuple[Any, ...]:
        x, w, streams, *alphas, bias = case.make()
        return x, w, streams, *(bias.new_full((1,), alpha) for alpha in alphas), bias

    return case.in_training(0, 1, 3, 4, 5, 6, traffic=3, make=make)


CASES = (
    *(coefficients(16384, 2048), sinkhorn(16384), residual(16384, 2048)),
    learned_coefficients(16384, 2048),
    sinkhorn(16384).in_training(0, traffic=2.5),
    residual(16384, 2048).in_training(0, 1, 2, traffic=(5 * STREAMS + 3) / (2 * STREAMS + 1)),
)
