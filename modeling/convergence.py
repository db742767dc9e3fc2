"""Train small models on real text, patched and stock from one seed. Exits with 1 unless their losses end within 1%."""

import argparse
import copy
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import tilegym
from common import positive
from training import load_in_nf4, random_batches, read_text, train, with_lora

LAST_STEPS, TOLERANCE = 20, 0.01

_SMALL = {
    "vocab_size": 256,  # a token is a byte
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "output_router_logits": True}
_DELTA_RULE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": _SMALL,
    "gemma2": {**_SMALL, "sliding_window": 96, "query_pre_attn_scalar": 64},
    "qwen3_moe": {**_SMALL, **_EXPERTS},
    "qwen3_5_text": {**_SMALL, **_DELTA_RULE, "layer_types": ["linear_attention", "full_attention"]},
}
# On the Qwen2, once it has learnt the text backwards; and the packages that each needs.
ADAPTERS = {"lora": ("peft",), "qlora": ("peft", "bitsandbytes")}

Curves = dict[str, list[float]]


def build(family: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def build_adapted(kind: str, batches: Tensor) -> Any:
    base = build("qwen2")
    list(train(base, batches.flip(-1), 1e-3))
    if kind == "qlora":
        with tempfile.TemporaryDirectory() as folder:
            base.save_pretrained(folder)
            base = load_in_nf4(folder)
    return with_lora(base, 16)


def train_both(family: str, batches: Tensor) -> tuple[Curves, str]:
    """The two loss curves, and the backends that served the patched model. On a GPU that is `cutile` alone."""
    stock = build_adapted(family, batches) if family in ADAPTERS else build(family)
    with tilegym.use_backend("cutile" if torch.cuda.is_available() else "auto"), tilegym.record_calls() as calls:
        patched = list(train(tilegym.patch(copy.deepcopy(stock)), batches, 1e-3))
    backends = " and ".join(sorted({backend for _, backend in calls}))
    return {"stock": list(train(stock, batches, 1e-3)), "patched": patched}, backends


def plot(results: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(4 * len(results), 3), layout="constrained")
    for number, (family, curves) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), number, title=family, xlabel="step", ylabel="loss")
        axes.plot(curves["stock"], label="stock", linewidth=2.5, color="silver")
        axes.plot(curves["patched"], label="patched", linewidth=0.8, color="tab:blue")
        axes.legend()
    figure.savefig(path, dpi=90)


def main(arguments: argparse.Namespace) -> int:
    batches = random_batches(torch.tensor(list(read_text(None).encode())), arguments.steps, arguments.batch, 256)
    results, gaps = {}, []
    for family in arguments.family:
        results[family], backends = train_both(family, batches)
        stock, patched = (statistics.fmean(curve[-LAST_STEPS:]) for curve in results[family].values())
        gaps.append(abs(patched / stock - 1))
        print(f"{family}: stock {stock:.4f}, patched {patched:.4f} on {backends}; {gaps[-1]:.2%} apart")
    plot(results, arguments.plot)
    return 0 if all(gap <= TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--family", action="append", choices=(*FAMILIES, *ADAPTERS), help="may be repeated (default: all)"
    )
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--plot", type=Path, default=Path("convergence.png"))
    arguments = parser.parse_args()
    if arguments.plot.suffix not in (".png", ".svg", ".pdf") or not arguments.plot.parent.is_dir():
        parser.error(f"--plot: expected a .png, .svg or .pdf file in a folder that exists, got {arguments.plot}")
    arguments.family = arguments.family or [*FAMILIES, *ADAPTERS]
    for family in arguments.family:
        if missing := [name for name in ADAPTERS.get(family, ()) if importlib.util.find_spec(name) is None]:
            parser.error(f"{family} needs `pip install {' '.join(missing)}`; or choose other runs with --family")
    sys.exit(main(arguments))
