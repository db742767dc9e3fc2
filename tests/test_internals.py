"""The private names that tilegym borrows. Each exists, and those of PyTorch and cuTile are used in one file."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import cuda.tile as ct
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tilegym import _torch_internals

PACKAGE = Path(__file__).parents[1] / "tilegym"

OF_TORCH = """
torch._assert_async
torch._C._are_functorch_transforms_active
torch._C._AutoDispatchBelowAutograd
torch._C._autograd._get_current_graph_task_keep_graph
torch._C._autograd._top_saved_tensors_default_hooks
torch._C._current_graph_task_id
torch._C._dispatch_has_kernel_for_dispatch_key
torch._C._dynamo.guards._empty_strided_cpu
torch._C._dynamo.guards._empty_strided_cuda
torch._C._dynamo.guards.dict_version
torch._C._dynamo.guards.TensorGuards
torch._C._functorch.is_batchedtensor
torch._C._functorch.is_legacy_batchedtensor
torch._C._get_deterministic_algorithms
torch._C._is_any_autocast_enabled
torch._C._is_tracing
torch._C._len_torch_dispatch_stack
torch._C._nn.scaled_dot_product_attention
torch._C.DisableTorchFunctionSubclass
torch._dynamo.mark_static
torch._subclasses.FakeTensor
torch._subclasses.functional_tensor.FunctionalTensor
torch.autograd.forward_ad._current_level
torch.nn.modules.module._global_backward_hooks
torch.nn.modules.module._global_backward_pre_hooks
torch.nn.modules.module._global_forward_hooks
torch.nn.modules.module._global_forward_pre_hooks
torch.Tensor._base
torch.utils._pytree.tree_map
"""
OF_GPU_BUILDS = "torch._C._cuda_getDevice torch._C._cuda_getCurrentRawStream" if torch.version.cuda else ""
OF_CUTILE = """
cuda.tile._cext.default_tile_context
cuda.tile._cext.get_compute_capability
cuda.tile._cext.get_driver_version
cuda.tile._compile._compiler_lock
cuda.tile._compile.compile_cubin
"""
OF_TRANSFORMERS = """
transformers.GenerationConfig._get_default_generation_params
transformers.GenerationMixin._beam_search
transformers.GenerationMixin._prefill
transformers.GenerationMixin._prepare_generation_config
transformers.GenerationMixin._sample
transformers.GenerationMixin._update_model_kwargs_for_generation
transformers.PreTrainedConfig._get_generation_parameters
transformers.generation.continuous_batching.ContinuousBatchingManager._run_generation_loop
transformers.generation.continuous_batching.continuous_api.gc
transformers.generation.continuous_batching.continuous_api.resolve_continuous_batching_config
transformers.utils.output_capturing._active_collector
"""
OF_PEFT = "peft.tuners.lora.model._adapter_names_pre_forward_hook"


@pytest.mark.parametrize("name", (OF_TORCH + OF_GPU_BUILDS + OF_CUTILE + OF_TRANSFORMERS + OF_PEFT).split())
def test_it_has_not_moved(name):
    assert pkgutil.resolve_name(name) is not None


def test_a_batching_manager_asks_for_its_processor_by_a_name_that_we_know():
    manager = pkgutil.resolve_name("transformers.generation.continuous_batching.ContinuousBatchingManager")
    assert vars(manager).keys() & {"_get_batch_processor", "_create_batch_processor"}


def test_a_cutile_kernel_keeps_its_function_and_compiles_by_a_method():
    def nothing():
        pass

    assert ct.kernel(nothing)._pyfunc is nothing
    assert len(inspect.signature(ct.kernel._compile).parameters) == 4  # as `Variant._compile` has


def test_dynamo_knows_a_constant_function_by_the_same_mark():
    ours, theirs = (lambda: 0), torch.compiler.assume_constant_result(lambda: 0)
    _torch_internals.mark_constant(ours)
    assert vars(ours) == vars(theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.eval(),
        lambda module: module.register_forward_hook(print),
        lambda module: setattr(module, "forward", print),
        lambda module: delattr(module, "weight"),
    ],
)
def test_dynamo_numbers_the_changes_to_dicts(change):
    module = torch.nn.Linear(1, 1)
    watch = _torch_internals.DictWatch([vars(module), module._parameters, module._forward_hooks])
    answers = [watch.may_have_changed() for _ in range(4)]
    assert sys.version_info < (3, 12) or not answers[-1]
    change(module)
    assert watch.may_have_changed()


def test_a_checkpoint_has_a_frame_that_recomputes():
    frames = []
    checkpoint(lambda _: frames.append(_torch_internals.checkpoint_frame()), torch.ones(1), use_reentrant=False)
    assert callable(frames[0].recompute_fn)
    assert _torch_internals.checkpoint_frame() is None


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\btorch(\.\w+)*\._(C|dynamo|subclasses|functorch|inductor|pytree)\b", "_torch_internals.py"),
        (r"\b(ct|cuda\.tile)(\.| import )_", "kernels/cutile/compiling.py"),
    ],
)
def test_one_file_does_the_borrowing(pattern, home):
    users = [path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text(encoding="utf-8"))]
    assert users == [PACKAGE / home]
