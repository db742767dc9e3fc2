from unittest import mock

import torch

import tilegym
from tests.transformers.models import assert_same, tokens
from tilegym.transformers.generation import text
from tilegym.transformers.generation.caches import layers_of

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


def prompt(*lengths):
    """Left-padded."""
    ids = tokens(len(lengths), max(lengths))
    mask = torch.tensor([[0] * (max(lengths) - n) + [1] * n for n in lengths], device=ids.device)
    return {"input_ids": ids * mask, "attention_mask": mask}


def why_not_fast(model):
    return "; ".join(tilegym.report(model)["fast_generate"].notes)


def generate_fast(model, **options):
    result = model.generate(**options)
    assert tilegym.report(model)["fast_generate"].swapped == 1
    assert not (reason := why_not_fast(model)), reason
    return result


def real_tokens():
    """Where launches are left out, the chosen token would be junk, and the next step could not embed it."""
    choose = text.choose
    return mock.patch.object(text, "choose", lambda *arguments: choose(*arguments).zero_())


def assert_same_output(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for name in ("logits", "scores"):
        assert_same(torch.stack(actual[name]), torch.stack(expected[name]))


def assert_same_cache(actual, expected, mask=None):
    """What lies at the prompt's padding is never read, and may differ."""
    assert type(actual) is type(expected)
    length = int(actual.get_seq_length())
    assert length == expected.get_seq_length()
    for ours, theirs in zip(layers_of(actual), layers_of(expected), strict=True):
        assert type(ours) is type(theirs)
        if hasattr(theirs, "conv_states"):
            assert ours.has_previous_state == theirs.has_previous_state
            assert_same(ours.conv_states[0], theirs.conv_states[0])
            if theirs.recurrent_states[0] is not None:
                assert_same(ours.recurrent_states[0], theirs.recurrent_states[0])
            continue
        assert (ours.get_seq_length(), ours.keys.shape) == (length, theirs.keys.shape)
        kept = 1
        if mask is not None:
            kept = torch.nn.functional.pad(mask, (0, length - mask.shape[1]), value=1)[
                :, None, -ours.keys.shape[2] :, None
            ]
        assert_same(ours.keys * kept, theirs.keys * kept)
        assert_same(ours.values * kept, theirs.values * kept)


def both(stock, patched, **options):
    """Hold the fast loop to the stock model's, with the same random numbers."""
    options = {"max_new_tokens": 8, "do_sample": False, **EVERYTHING, **options}
    torch.manual_seed(1)
    expected = stock.generate(**options)
    torch.manual_seed(1)
    actual = generate_fast(patched, **options)
    assert_same_output(actual, expected)
    return actual, expected
