"""Functions on tiles that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilegym.kernels.shared import constants
from tilegym.kernels.triton.arrays import Record, Tile

INF = tl.constexpr(float("inf"))
NEG_INF = tl.constexpr(float("-inf"))
NAN = tl.constexpr(0x7FC00000)  # its bits: Triton checks that a global still equals itself
LOG2_E = tl.constexpr(constants.LOG2_E)
LOWEST = tl.constexpr(constants.LOWEST)

_GELU_TANH_SCALE = tl.constexpr(constants.GELU_TANH_SCALE)
_GELU_CUBIC = tl.constexpr(constants.GELU_CUBIC)
_NORMAL_PEAK = tl.constexpr(constants.NORMAL_PEAK)
_SQRT_HALF = tl.constexpr(constants.SQRT_HALF)
_ERFC_POLYNOMIAL = tl.constexpr(constants.ERFC_POLYNOMIAL)
_TANH_SERIES = tl.constexpr((21844 / 6081075, -1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0))


@triton.jit
def await_inputs(tile: tl.constexpr) -> None:
    """In a chain of kernels, let the next one start, and wait for the one before. Only constants are read earlier."""
    if tile.starts_early:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def dot(a: Tile, b: Tile, accumulator: Tile, tf32: tl.constexpr) -> Tile:
    """Triton's own default would round fp32 operands to TF32."""
    return tl.dot(a, b, accumulator, input_precision=None if tf32 else "ieee")


@triton.jit
def not_a_number() -> Tile:
    return tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def tanh(x: Tile, exact: tl.constexpr) -> Tile:
    """The formula errs by 1e-7 everywhere. To keep that relative near 0, `exact` takes the series there."""
    result = 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E)))
    if exact:
        result = tl.where(tl.abs(x) < 0.45, x * _polynomial(x * x, _TANH_SERIES), result)
    return result


@triton.jit
def activate(x: Tile, activation: tl.constexpr) -> Tile:
    """Apply an activation, chosen at compile time, to an fp32 tile."""
    if activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif activation is not None:
        x = x * _share(x, activation)
    return x


@triton.jit
def activate_with_slope(x: Tile, activation: tl.constexpr) -> Record:
    """The activation and its derivative."""
    share = _share(x, activation)
    if activation == "relu":
        growth = 0.0
    elif activation == "gelu":
        growth = tl.exp2(x * x * (-0.5 * LOG2_E)) * _NORMAL_PEAK
    elif activation == "silu":
        growth = share * (1 - share)
    else:
        growth = share * (1 - share) * (1 + 3 * _GELU_CUBIC * x * x) * _GELU_TANH_SCALE
    return x * share, share + x * growth


@triton.jit
def _share(x: Tile, activation: tl.constexpr) -> Tile:
    """Each activation is x times a share between 0 and 1. For the tanh GELU, (1 + tanh(u)) / 2 is sigmoid(2u)."""
    if activation == "gelu":
        z = tl.abs(x) * _SQRT_HALF
        t = 1 / (1 + 0.5 * z)
        tail = 0.5 * t * tl.exp2((_polynomial(t, _ERFC_POLYNOMIAL) - z * z) * LOG2_E)
        share = tl.where(x < 0, tail, 1 - tail)
    elif activation == "relu":
        share = tl.where(x <= 0, 0.0, 1.0)
    elif activation == "silu":
        share = 1 / (1 + tl.exp2(x * -LOG2_E))
    else:
        share = 1 / (1 + tl.exp2(x * (1 + x * x * _GELU_CUBIC) * (-_GELU_TANH_SCALE * LOG2_E)))
    return share


@triton.jit
def _polynomial(x: Tile, coefficients: tl.constexpr) -> Tile:
    value = tl.zeros_like(x)
    for index in tl.static_range(len(coefficients.value)):
        value = value * x + coefficients[index]
    return value
