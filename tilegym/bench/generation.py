"""The contests of `model.generate`: a decoding step of the patched model against one of transformers' own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym.bench.contest import Baseline, Contest, Function
from tilegym.bench.models import random_inputs, random_subject
from tilegym.bench.timer import Batch
from tilegym.transformers import patch, report

PEER = "torch.compile"
MAIN_ROW = "generate/Qwen2-7B-b1"
NEW_TOKENS = 256
QWEN_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}

# All the logits would take gigabytes.
_CHECKED_EVERY = 16  # steps
_CHECKED_ROWS = 16


@dataclass(frozen=True)
class Work:
    model: str
    batch: int = 1
    prompt: int = 128
    # `PEER` has a static cache. "greedy" is ours, where the row samples, and "no adapter" is ours too.
    peers: tuple[str, ...] = (PEER,)
    cache: str | None = None
    format: str | None = None  # one of `checkpoints.FORMATS`
    lora_rank: int | None = None
    image_side: int = 0  # in tokens, of an image that is part of the one prompt


_STOCK, _GREEDY, _OF_LORA = ("stock",), ("greedy",), ("no adapter", "stock")
ROWS = {
    MAIN_ROW: Work("Qwen2-7B"),
    "generate/Qwen2-7B-b1-sampled": Work("Qwen2-7B", peers=_GREEDY),
    "generate/Qwen2-7B-b8": Work("Qwen2-7B", batch=8, peers=_STOCK),
    "generate/Qwen2-7B-b16": Work("Qwen2-7B", batch=16),
    "generate/Qwen2-7B-b64": Work("Qwen2-7B", batch=64, peers=_STOCK),
    "generate/Qwen2-7B-b64-sampled": Work("Qwen2-7B", batch=64, peers=_GREEDY),
    "generate/Qwen2-7B-b128": Work("Qwen2-7B", batch=128, peers=_STOCK),
    "generate/Qwen2-7B-b256": Work("Qwen2-7B", batch=256, peers=_STOCK),
    "generate/Qwen2-7B-b1-static": Work("Qwen2-7B", peers=_STOCK, cache="static"),
    "generate/Qwen2.5-0.5B-b1": Work("Qwen2.5-0.5B"),
    "generate/Qwen2.5-0.5B-b1-sampled": Work("Qwen2.5-0.5B", peers=_GREEDY),
    "generate/Gemma2-9B-b1": Work("Gemma2-9B"),
    "generate/Qwen2-7B-b1-s8192": Work("Qwen2-7B", prompt=8192),
    "generate/Qwen3-30B-A3B-b1": Work("Qwen3-30B-A3B"),
    "generate/Qwen3.5-2B-b1": Work("Qwen3.5-2B", peers=_STOCK),
    "generate/Qwen3.5-9B-b1": Work("Qwen3.5-9B", peers=_STOCK),
    "generate/Gemma3-12B-b1": Work("Gemma3-12B", peers=_STOCK),
    "generate/GLM-4-9B-b1": Work("GLM-4-9B", peers=_STOCK),
    "generate/Qwen3.5-35B-A3B-b1": Work("Qwen3.5-35B-A3B", peers=_STOCK),
    "generate/Qwen2.5-VL-7B-b1-image": Work("Qwen2.5-VL-7B", prompt=384, peers=_STOCK, image_side=16),
    "generate/DeepSeek-V2-Lite-b1": Work("DeepSeek-V2-Lite", peers=_STOCK),
    "generate/Qwen2-7B-int4-b1": Work("Qwen2-7B", peers=_STOCK, format="int4"),
    "generate/Qwen2-7B-int4-b16": Work("Qwen2-7B", batch=16, peers=_STOCK, format="int4"),
    "generate/Qwen2-7B-nf4-b1": Work("Qwen2-7B", peers=_STOCK, format="nf4"),
    "generate/Qwen2-7B-fp8-b1": Work("Qwen2-7B", peers=_STOCK, format="fp8"),
    # The stock layers of these two need kernels from the Hub.
    "generate/Qwen2-7B-fp8-blocks-b1": Work("Qwen2-7B", peers=(), format="fp8-blocks"),
    "generate/gpt-oss-20b-mxfp4-b1": Work("gpt-oss-20b", peers=(), format="mxfp4"),
    "generate/Qwen2-7B-lora-b1": Work("Qwen2-7B", peers=_OF_LORA, lora_rank=16),
    "generate/Qwen2.5-1.5B-lora-b32": Work("Qwen2.5-1.5B", batch=32, peers=_OF_LORA, lora_rank=16),
}


def generation_contest(row: str, backend: str = "auto") -> Contest:
    work = ROWS[row]
    subject = random_subject(work.model, work.format, work.lora_rank)
    ours = subject.load()
    image = random_inputs(ours, work.batch, work.prompt + NEW_TOKENS, work.image_side)
    text = image.pop("input_ids")
    shown = {name: x[:, : work.prompt] if name == "mm_token_type_ids" else x for name, x in image.items()}
    checked = torch.arange(work.prompt - 1, text.shape[1] - 1, device=text.device)[_CHECKED_EVERY - 1 :: _CHECKED_EVERY]
    prompt, rows = text[:, : work.prompt], slice(None, None, -(-work.batch // _CHECKED_ROWS))
    greedy = functools.partial(fast_generate(ours, prompt), cache_implementation=work.cache, **shown)
    stock = functools.cache(subject.load)

    def eager(**options: Any) -> Tensor:
        return _generate(stock(), prompt, cache_implementation=work.cache, disable_compile=True, **shown, **options)

    peers: dict[str, Callable[[], Function | Baseline]] = {
        PEER: lambda: compiled_generate(subject.load(), prompt),
        "stock": lambda: eager,
        "greedy": lambda: greedy,
        "no adapter": lambda: Baseline(fast_generate(subject.load().unload(), prompt)),
    }
    return Contest(
        row,
        backend,
        functools.partial(greedy, **QWEN_SAMPLING) if work.peers == _GREEDY else greedy,
        {name: peers[name] for name in work.peers},
        functools.partial(_logits_when_fed, text, work.prompt, rows),
        exact=subject.exact()(text[rows], **image, logits_to_keep=checked, use_cache=False).logits,
        pytorch=subject.pytorch()(text[rows], **image, logits_to_keep=checked, use_cache=False).logits,
        batch_of=lambda generate: Batch(functools.partial(_decoding_us, generate), NEW_TOKENS - 1, generate is eager),
        rounds=3,
        clock=lambda run: run(),  # type: ignore[arg-type, return-value]
        bytes=step_bytes(ours, work.batch, work.prompt + NEW_TOKENS // 2),
    )


def fast_generate(model: Any, prompt: Tensor) -> Function:
    patch(model)

    def generate(is_checked: bool = True, **options: Any) -> Tensor:
        tokens = _generate(model, prompt, **options)
        if is_checked:
            check_fast(model)
        return tokens

    return generate


def check_fast(model: Any) -> None:
    if notes := report(model)["fast_generate"].notes:
        raise RuntimeError(notes[0])


def compiled_generate(model: Any, prompt: Tensor) -> Function:
    torch.compiler.reset()

    def generate(**options: Any) -> Tensor:
        tokens = _generate(model, prompt, cache_implementation="static", **options)
        if "_compiled_call" not in vars(model):
            raise RuntimeError("transformers did not compile the model")
        return tokens

    return generate


def step_bytes(model: Any, batch: int, length: int) -> int:
    """What a step has to read: every weight as stored, but the embeddings and unchosen experts; and the KV cache."""
    config, total, layers = model.config, model.lm_head.weight.nbytes, model.get_decoder().layers
    for name, weight in layers.state_dict().items():
        is_experts = ".experts." in name
        total += weight.nbytes * config.num_experts_per_tok // weight.shape[0] if is_experts else weight.nbytes
    cached = ("k_proj", "v_proj", "kv_a_proj_with_mqa")
    widths = sum(layer.out_features for name, layer in layers.named_modules() if name.endswith(cached))
    return total + batch * length * widths * model.dtype.itemsize


def _generate(model: Any, prompt: Tensor, **options: Any) -> Tensor:
    """Its EOS token is looked for at every step, and never comes."""
    ending = {
        "max_new_tokens": NEW_TOKENS,
        "eos_token_id": model.config.get_text_config().vocab_size,
        "pad_token_id": 0,
    }
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **ending, **options)


class _Stopwatch:
    """A logits processor, which is where both loops show a step's end. transformers is slower to call a function."""

    def __init__(self) -> None:
        self.start, self.stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._marks = iter([self.start, *[None] * (NEW_TOKENS - 2), self.stop])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if event := next(self._marks):
            event.record()
        return scores


def _decoding_us(generate: Function) -> float:
    """From the prefill's logits to the last step's."""
    generate(logits_processor=[watch := _Stopwatch()])
    watch.stop.synchronize()
    return watch.start.elapsed_time(watch.stop) * 1e3


def _logits_when_fed(text: Tensor, prompt: int, rows: slice, generate: Function) -> Tensor:
    kept = []

    def feed(ids: Tensor, scores: Tensor) -> Tensor:
        if (ids.shape[1] - prompt + 1) % _CHECKED_EVERY == 0:
            kept.append(scores[rows].clone())
        return torch.full_like(scores, -torch.inf).scatter_(1, text[:, ids.shape[1], None], 0.0)

    generate(logits_processor=[feed], repetition_penalty=1.0)
    return torch.stack(kept, 1)
