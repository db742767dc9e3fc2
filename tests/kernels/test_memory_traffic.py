"""What the attention kernels read, counted in the emulator."""

import pytest
import torch

from tilegym import ops, testing
from tilegym.testing import language

LENGTH = 1024


def keys_read(monkeypatch, queries, heads=1, **options):
    """How many key rows are loaded, in all, from a cache of one KV head."""
    q, (k, v) = torch.randn(1, heads, queries, 16).bfloat16(), torch.randn(2, 1, 1, LENGTH, 16).bfloat16()
    rows, load = [], language.load

    def counting(array, index, shape, **hints):
        rows.append(shape[2] if array.data.data_ptr() == k.data_ptr() else 0)
        return load(array, index, shape, **hints)

    with monkeypatch.context() as patch, testing.emulate():
        patch.setattr(language, "load", counting)
        ops.attention(q, k, v, **options, backend="cutile")
    return sum(rows)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"causal": True}, 0.57),
        ({"causal": True, "window": 128}, 0.25),
        ({"kv_lens": torch.tensor([256])}, 0.25),
        ({"key_mask": torch.arange(LENGTH)[None] >= 768}, 0.25),
        ({"key_mask": torch.arange(LENGTH)[None] < 256}, 0.25),
        ({"segment_ids": torch.arange(LENGTH)[None] // 256}, 0.25),
    ],
    ids=["causal", "window", "kv_lens", "left padding", "right padding", "documents"],
)
def test_prefill_skips_hidden_tiles(options, share, monkeypatch):
    assert 0 < keys_read(monkeypatch, LENGTH, **options) <= share * keys_read(monkeypatch, LENGTH)


def test_decode_reads_a_kv_head_once_for_its_group(monkeypatch):
    assert keys_read(monkeypatch, 1, heads=7) == LENGTH
    assert keys_read(monkeypatch, 1, heads=7, causal=True, window=256) == 256
