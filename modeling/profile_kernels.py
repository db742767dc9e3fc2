"""Show where a patched model's time goes, kernel by kernel: in a prefill and a decode step, or in training."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile
from transformers import DynamicCache

import tilegym
from common import model_arguments, positive, run
from tilegym.bench.models import load_model


def show_profile(title: str, step: Callable[[], object], top: int) -> None:
    on_gpu = torch.cuda.is_available()
    with profile(acc_events=True) as profiler, tilegym.record_calls() as calls:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    events = [event for event in profiler.key_averages() if (event.device_type == DeviceType.CUDA) == on_gpu]
    times = sorted(
        ((e.self_device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key) for e in events), reverse=True
    )
    total = sum(microseconds for microseconds, _, _ in times)
    backends = ", ".join(f"{op} on {backend}" for op, backend in sorted(calls))
    print(f"\n{title}: {total / 1e3:.2f} ms in kernels; {backends}")
    # cuTile appends a kernel's signature to its name.
    for microseconds, count, name in times[:top]:
        print(f"{microseconds / total:7.1%} {microseconds / 1e3:9.3f} ms {count:5} x  {name.partition('_Kt')[0][:70]}")


@torch.no_grad()
def profile_inference(model: Any, tokens: torch.Tensor, top: int) -> None:
    warm_up, cache = DynamicCache(config=model.config), DynamicCache(config=model.config)

    def forward(tokens: torch.Tensor, cache: DynamicCache) -> None:
        model(tokens, past_key_values=cache, logits_to_keep=1)

    forward(tokens, warm_up)
    forward(tokens[:, :1], warm_up)
    show_profile("Prefill", lambda: forward(tokens, cache), top)
    show_profile("Decode step", lambda: forward(tokens[:, :1], cache), top)


def profile_training(model: Any, tokens: torch.Tensor, top: int) -> None:
    def step() -> None:
        torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))

    model.train()
    step()
    show_profile("Forward and backward", step, top)


def main(arguments: argparse.Namespace) -> None:
    model = tilegym.patch(load_model(arguments.model))
    print(tilegym.report(model))
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (arguments.batch, arguments.length), device=model.device)
    with tilegym.use_backend(arguments.backend):
        (profile_training if arguments.train else profile_inference)(model, tokens, arguments.top)


if __name__ == "__main__":
    parser = model_arguments(__doc__)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=2048)
    parser.add_argument("--top", type=positive, default=10, help="how many kernels to list")
    parser.add_argument("--train", action="store_true", help="profile a forward and backward pass")
    parser.add_argument("--backend", default="auto")
    run(main, parser)
