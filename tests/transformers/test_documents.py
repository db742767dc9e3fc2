"""Packed documents give the logits, the loss and the gradients that each gives alone."""

import pytest
import torch
import transformers

from tests.helpers import DEVICE, tensor
from tests.transformers.models import (
    CACHE,
    RECURRENT,
    assert_same,
    assert_same_gradients,
    each_family,
    on_kernels_alone,
    stock_and_patched,
    tokens,
)

pytestmark = pytest.mark.usefixtures("training")

each_kind_of_layer = pytest.mark.parametrize("family", ["llama", "gemma3", *RECURRENT])

LENGTHS = ((5, 1, 8), (12, 2))
POSITIONS = [[place for length in row for place in range(length)] for row in LENGTHS]


def each_alone(model, ids):
    rows = (row[None].split(lengths, 1) for row, lengths in zip(ids, LENGTHS, strict=True))
    return torch.cat([torch.cat([model(document).logits for document in row], 1) for row in rows])


@each_family
@torch.no_grad()
def test_positions_that_restart(family):
    (stock, patched), ids = stock_and_patched(family), tokens(2, 14)
    with on_kernels_alone():
        assert_same(patched(ids, position_ids=tensor(POSITIONS)).logits, each_alone(stock, ids))


@each_kind_of_layer
@pytest.mark.parametrize("how", ["no cache", "ones", "static cache", "offsets", "seq_idx", "by position", "weights"])
@torch.no_grad()
def test_each_way_to_pass_them(how, family):
    (stock, patched), ids, positions = stock_and_patched(family), tokens(2, 14), tensor(POSITIONS)
    offsets = tensor([0, 5, 6, 14, 26, 28, 28], torch.int32)
    inputs = {
        "no cache": {"use_cache": False},
        "ones": {"attention_mask": torch.ones_like(ids)},
        "static cache": {CACHE: transformers.StaticCache(patched.config, 20)},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "seq_idx": {"seq_idx": (positions == 0).flatten().cumsum(0).view(2, 14).int() - 1},
        "weights": {"output_attentions": True},
    }
    with on_kernels_alone():
        if how == "by position":
            logits = patched.lm_head(patched.get_decoder()(ids, None, positions).last_hidden_state)
        else:
            logits = patched(ids, position_ids=positions, **inputs[how]).logits
    assert_same(logits, each_alone(stock, ids))


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"is_causal": False}), *((x, {}) for x in RECURRENT)], ids=str
)
@pytest.mark.parametrize("sends", [None, "return_flash_attn_kwargs", "return_seq_idx"])
def test_a_padding_free_collators_loss_and_gradients(sends, family, options):
    stock, patched = (model.train() for model in stock_and_patched(family, **options))
    documents = [tokens(1, 5), tokens(1, 7)]
    collator = transformers.DataCollatorWithFlattening(**{sends: True} if sends else {})
    batch = collator([{"input_ids": document[0].tolist()} for document in documents])
    loss = patched(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}).loss
    expected = sum(stock(document, labels=document, num_items_in_batch=10).loss for document in documents)
    torch.autograd.backward((loss, expected))
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)


@each_kind_of_layer
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_document_goes_on_from_the_cache_or_starts_after_it(cache, family):
    (stock, patched), ids, positions = stock_and_patched(family), tokens(2, 14), tensor(POSITIONS)
    cache = (
        transformers.StaticCache(patched.config, 20)
        if cache == "static"
        else transformers.DynamicCache(config=patched.config)
    )
    turns = [
        patched(ids[:, turn], position_ids=positions[:, turn], **{CACHE: cache}).logits
        for turn in (slice(5), slice(5, 14))
    ]
    assert_same(torch.cat(turns, 1), each_alone(stock, ids))


@each_kind_of_layer
@pytest.mark.parametrize("kind", ["jump", "jump with a mask", "padding"])
@torch.no_grad()
def test_what_starts_no_document(kind, family):
    (stock, patched), ids = stock_and_patched(family), tokens(1, 8)
    mask = tensor([[0, 0, 1, 1, 0, 1, 1, 0] if kind == "padding" else [1] * 8])
    inputs = {"position_ids": tensor([[0, 0, 0, 1, 0, 2, 3, 0] if kind == "padding" else [0, 1, 2, 9, 10, 4, 5, 6]])}
    inputs |= {} if kind == "jump" else {"attention_mask": mask, "use_cache": False}
    assert_same(*(model(ids, **inputs).logits[mask == 1] for model in (patched, stock)))


@each_kind_of_layer
@pytest.mark.parametrize("is_apart", [False, True])
@torch.no_grad()
def test_a_4d_mask_decides(is_apart, family):
    (stock, patched), ids, positions = stock_and_patched(family, sliding_window=99), tokens(2, 14), tensor(POSITIONS)
    documents = (positions == 0).cumsum(1) * is_apart
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    inputs = {"position_ids": positions, "attention_mask": torch.where(visible, 0, torch.finfo(torch.float32).min)}
    assert_same(patched(ids, **inputs).logits, each_alone(stock, ids) if is_apart else stock(ids, **inputs).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@torch.no_grad()
def test_compiled(family):
    (stock, patched), ids = stock_and_patched(family), tokens(2, 14)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    inputs = {"position_ids": tensor(POSITIONS), "attention_mask": torch.ones_like(ids), "use_cache": False}
    assert_same(compiled(ids, **inputs).logits, each_alone(stock, ids))


def test_numbers_for_other_tokens_are_refused():
    with pytest.raises(ValueError, match=r"seq_idx: expected shape \[2, 14\]"):
        stock_and_patched("llama")[1](tokens(2, 14), seq_idx=tensor([[0] * 9] * 2))
