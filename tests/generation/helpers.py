import torch

import tilegym
from tests.transformers.models import assert_same, tokens

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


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


def assert_same_output(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for name in ("logits", "scores"):
        assert_same(torch.stack(actual[name]), torch.stack(expected[name]))


def both(stock, patched, **options):
    """Hold the fast loop to the stock model's, with the same random numbers."""
    options = {"max_new_tokens": 8, "do_sample": False, **EVERYTHING, **options}
    torch.manual_seed(1)
    expected = stock.generate(**options)
    torch.manual_seed(1)
    actual = generate_fast(patched, **options)
    assert_same_output(actual, expected)
    return actual, expected
