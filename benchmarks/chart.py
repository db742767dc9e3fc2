"""Draws the README's chart from the recorded results: `python benchmarks/chart.py docs/speed.png`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from tilegym import _files as files
from tilegym.bench.results import Results

BARS = {
    "Gemma2 attention, against flex_attention": ("attention/gemma2-b2-s8192", "cutile"),
    "MLA prefill, against flex_attention": ("mla/causal-b4-s4096", "cutile"),
    "MoE, against torch._grouped_mm": ("fused_moe/t8192", "cutile"),
    "Softmax over a vocabulary, against Liger": ("softmax/1024x151936", "cuda"),
    "Block-scaled float8 GEMM, against cuBLAS": ("w8a8_block_fp8_matmul/m8192-n8192-k8192", "cuda"),
    "Causal attention, against cuDNN": ("attention/causal-b4-s4096", "cuda"),
    "Gated delta rule, against fla": ("chunk_gated_delta_rule/b1-t8192", "cutile"),
    "GEMM, against cuBLAS": ("matmul/m8192-n8192-k8192", "cutile"),
    "RMSNorm, against the best of three": ("rms_norm/16384x3584", "cutile"),
    "Causal attention with backward, against cuDNN": ("attention/causal-b4-s4096-train", "cuda"),
}


def main(target: str) -> None:
    run = files.read(Path(__file__).with_name("results") / "h200-headline.json", Results)
    rows = {row.key: row for row in run.rows}
    figure = Figure((9, 3.4), layout="constrained")
    axes = figure.subplots()
    labels = sorted(BARS, key=lambda label: rows[BARS[label]].speed_up or 0)
    bars = axes.barh(labels, [rows[BARS[label]].speed_up for label in labels], color="#2b7bba")
    axes.bar_label(bars, fmt="%.2f", padding=8)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set(xlabel=f"The peer's time over ours, on an {run.gpu}", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
