"""Loading a model to measure, and the contest of a whole patched model."""

import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from tilegym.bench.checkpoints import EMBEDDING_STD, Checkpoint
from tilegym.bench.contest import Baseline, Contest, Function
from tilegym.bench.timer import Batch
from tilegym.cases.models import SHAPES
from tilegym.transformers import patch

PREFILL_ROW = "model/Qwen2-7B-prefill-4x2048"
PREFILL_ROWS = {  # with the format of each
    PREFILL_ROW: None,
    **{f"model/Qwen2-7B-{name}-prefill-4x2048": name for name in ("int4", "fp8", "fp8-blocks")},
}
PREFILL_TOKENS = (4, 2048)

_CHAOTIC = ("Qwen3.5-35B-A3B",)  # as transformers draws its weights, stock bf16 errs too much to judge by


def load_config(name: str, **changes: Any) -> Any:
    from transformers import AutoConfig

    if name in SHAPES:
        return AutoConfig.for_model(**copy.deepcopy(SHAPES[name]) | changes)
    return AutoConfig.from_pretrained(name, trust_remote_code=False, **changes)


def load_model(name: str, dtype: torch.dtype | None = None, **config: Any) -> Any:
    """A Hub name, a folder, or a key of `SHAPES` for random weights: on the GPU in bf16, or else on the CPU in fp32."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    device = _device()
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    if name in SHAPES:
        loader = AutoModelForImageTextToText if "vision_config" in SHAPES[name] else AutoModelForCausalLM
        with torch.device(device):
            model = loader.from_config(load_config(name, **config), dtype=dtype)
        if name in _CHAOTIC:
            nn.init.normal_(model.get_input_embeddings().weight, std=EMBEDDING_STD)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False, **config).to(device)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the softcap, and be no reference
    return model.eval()


def random_inputs(model: Any, rows: int, length: int, side: int = 0) -> dict[str, Tensor]:
    """With a `side`, each row starts with an image for Qwen's tower, of that many tokens squared."""
    config, device = model.config, model.device
    if not side:
        return {"input_ids": torch.randint(config.vocab_size, (rows, length), device=device)}
    ids = torch.randint(min(config.vision_start_token_id, config.image_token_id), (rows, length), device=device)
    ids[:, 0], ids[:, 1 : 1 + side**2] = config.vision_start_token_id, config.image_token_id
    tower = config.vision_config
    patches, width = (
        side * tower.spatial_merge_size,
        tower.in_channels * tower.temporal_patch_size * tower.patch_size**2,
    )
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id).int(),
        "pixel_values": torch.randn(rows * patches**2, width, device=device, dtype=model.dtype),
        "image_grid_thw": torch.tensor([[1, patches, patches]] * rows, device=device),
    }


class Subject(NamedTuple):
    """One set of random weights. Each function gives an unpatched model on them."""

    load: Callable[[], Any]
    exact: Callable[[], Any]
    pytorch: Callable[[], Any]  # its error sets the tolerance


def random_subject(name: str, format_name: str | None = None, lora_rank: int | None = None) -> Subject:
    if format_name is not None:
        checkpoint = Checkpoint(load_config(name), format_name, _device())
        exact, pytorch = (functools.partial(checkpoint.reference, x) for x in (torch.float32, torch.bfloat16))
        return Subject(checkpoint.load, exact, pytorch)
    model = load_model(name)
    if lora_rank is not None:
        model = with_lora(twin(model), lora_rank).eval()
    return Subject(lambda: twin(model), lambda: in_fp32(twin(model)), lambda: model)


def with_lora(model: Any, rank: int) -> Any:
    peft = importlib.import_module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))


def prefill_contest(row: str) -> Contest:
    subject = random_subject("Qwen2-7B", PREFILL_ROWS[row])
    ours, exact = patch(subject.load()), subject.exact()
    tokens = torch.randint(ours.config.vocab_size, PREFILL_TOKENS, device=ours.device)

    def prefill(model: Function) -> torch.Tensor:
        return model(tokens, logits_to_keep=1).logits

    peers: dict[str, Callable[[], Function | Baseline]] = {
        "stock": subject.load,
        "liger": lambda: under_liger(subject.load(), fused_loss=False),
    }
    layers = sum(weight.numel() for weight in exact.model.layers.parameters())
    attention = ours.config.num_hidden_layers * ours.config.hidden_size * tokens.shape[1]
    return Contest(
        row,
        "auto",
        ours,
        peers if row == PREFILL_ROW else {"bf16": lambda: Baseline(patch(load_model("Qwen2-7B")))},
        prefill,
        exact=prefill(exact),
        pytorch=prefill(subject.pytorch()),
        batch_of=lambda model: Batch(functools.partial(prefill, model), 1),
        rounds=10,
        flops=2 * tokens.numel() * (layers + attention),
    )


def twin(model: Any) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def in_fp32(model: Any) -> Any:
    """Each module's weights are widened only while it runs, as a wide copy of them all would not fit."""

    def widen(narrow: dict[str, Any], module: nn.Module, inputs: Any) -> Any:
        module._parameters.update({name: weight.float() for name, weight in narrow.items()})
        return inputs[0].float() if isinstance(module, nn.Conv3d) else None  # a tower has cast to the narrow dtype

    model.set_experts_implementation("eager")
    for module in model.modules():
        narrow = dict(module.named_parameters(recurse=False))
        module.register_forward_pre_hook(functools.partial(widen, narrow))
        module.register_forward_hook(lambda module, *_, narrow=narrow: module._parameters.update(narrow))
    return model


def under_liger(model: Any, fused_loss: bool) -> Function:
    """Liger also rebinds names for every model of the family. Here they hold only while this one runs."""
    apply = getattr(
        importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{model.config.model_type}"
    )
    names = vars(importlib.import_module(type(model).__module__))
    with mock.patch.dict(names):
        apply(model=model, fused_linear_cross_entropy=fused_loss)
        with_liger = dict(names)
    return mock.patch.dict(names, with_liger)(model.forward)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
