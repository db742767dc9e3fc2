"""The private names that tilegym uses of PyTorch. `tests/test_internals.py` says which a new release has moved."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module
from torch.utils import _pytree

TRACING_TENSORS = (FakeTensor, FunctionalTensor)  # which stand in for plain ones while PyTorch traces

assert_on_device = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd
builtin_sdpa = torch._C._nn.scaled_dot_product_attention
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
tree_map = _pytree.tree_map
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass

# By device type. Each takes a shape, strides and a dtype, and skips PyTorch's dispatcher.
EMPTY_STRIDED = {kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}") for kind in ("cpu", "cuda")}

_dict_version = torch._C._dynamo.guards.dict_version

# Only GPU builds have these. The public `torch.cuda.current_stream()` takes as long as a launch.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_traced() -> bool:
    """Whether PyTorch is recording this call, and so cannot be handed a raw kernel launch."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(x: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(x) or torch._C._functorch.is_batchedtensor(x)


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or itself."""
    return x if x._base is None else x._base


def has_autocast_rule(op: str, device_type: str) -> bool:
    """Whether autocast casts the arguments of an ATen op. That differs by device, and from release to release."""
    key = f"Autocast{device_type.upper()}"
    return device_type in ("cpu", "cuda") and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_graph_retained() -> bool:
    """Whether the backward pass that is running may run again. A tracer's may."""
    return torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()


def layout_check(*tensors: Tensor) -> Any:
    """Dynamo's test of whether as many different tensors have these types, shapes, strides, dtypes and devices.

    It also compares `requires_grad`, and whether autocast and inference mode are on. It holds no tensor.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def bare_apply(function: Any) -> Any:
    """An `autograd.Function`'s `apply`, less the Python that prepares it for torch.func."""
    return super(torch.autograd.Function, function).apply


def mark_constant(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, less its import of Dynamo, which takes seconds and loads Triton."""
    function._dynamo_marked_constant = True


def mark_static(x: Tensor) -> None:
    """While Dynamo traces: keep the sizes of `x` from becoming symbolic."""
    torch._dynamo.mark_static(x)


def has_saved_tensor_hooks() -> bool:
    return _top_saved_tensors_default_hooks(False) is not None


def checkpoint_frame() -> Any:
    """PyTorch's record of the checkpoint whose first pass is running, or None. Its `recompute_fn` runs the second."""
    hooks: Any = _top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__qualname__", "") != "_checkpoint_hook.__init__.<locals>.pack_hook":
        return None
    return hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")].cell_contents


def has_global_hooks() -> bool:
    """On the forward pass of all modules."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class DictWatch:
    """Tells at next to no cost that none of some dicts has changed. It misses an `update` of an empty, plain one.

    Dynamo numbers the dicts that it is asked about, and each later change to one, from one counter. So if two new dicts
    get numbers in a row, nothing has changed between them. Before Python 3.12 all dicts count, so that is rare.
    """

    def __init__(self, dicts: Iterable[dict[Any, Any]]) -> None:
        for each in dicts:
            _dict_version(each)
        self._number = _dict_version({})

    def may_have_changed(self) -> bool:
        """Since the last time that it was asked."""
        last, self._number = self._number, _dict_version({})
        return self._number != last + 1 or not _are_changes_numbered()


@functools.cache
def _are_changes_numbered() -> bool:
    _dict_version(vars(module := torch.nn.Module()))
    before = _dict_version({})
    module.training = False
    after = _dict_version({})
    return after > before + 1
