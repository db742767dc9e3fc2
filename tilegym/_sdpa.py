"""PyTorch's fused attention, kept away from cuDNN's backward pass.

PyTorch caches that pass for each layout of q, k and v, and reads every later gradient with the strides of the first.
It gives no error, and any code in the process may have come first.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilegym._layout import aligned
from tilegym._torch_internals import is_transformed
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.tracing import run_while_tracing

_switching = threading.RLock()  # PyTorch's switches are the whole process's, so another thread could undo ours


def sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return without_cudnn_backward(F.scaled_dot_product_attention, q, k, v, **options)


def without_cudnn_backward(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if not (needs_gradient(q, k, v, *options.values()) or is_transformed()):
        return attend(q, k, v, **options)
    is_compiling = torch.compiler.is_compiling()
    with contextlib.nullcontext() if is_compiling else _switching:
        kernels = [getattr(SDPBackend, name) for name in _allowed_but_cudnn()]
        with sdpa_kernel(kernels):
            out = attend(q, k, v, **options)
    if out.requires_grad and not is_compiling:
        out.register_hook(lambda grad: None if grad is None else aligned(grad))
    return out


@run_while_tracing
def _allowed_but_cudnn() -> tuple[str, ...]:
    """The caller may have ruled some out. `MATH` takes any call, and comes last."""
    cuda = torch.backends.cuda
    fused = {"FLASH_ATTENTION": cuda.flash_sdp_enabled(), "EFFICIENT_ATTENTION": cuda.mem_efficient_sdp_enabled()}
    return (*(name for name, is_allowed in fused.items() if is_allowed), "OVERRIDEABLE", "MATH")
