"""The census: a tiny model of every causal-LM type that transformers has, patched and held to its stock twin.

python -m tests.transformers.census > docs/model-types.md     all of them, and the table of what is swapped
"""

import copy
import dataclasses
import functools
import textwrap

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tilegym
from tests.transformers.models import tiny_config
from tilegym.testing import relative_error
from tilegym.transformers import twin
from tilegym.transformers.families import FAMILIES
from tilegym.transformers.support import support_of

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

_LAYERS, _MOST_WEIGHTS = 4, 3e7
_GENERAL = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)} | {"use_cache"}
_NOT_ARITHMETIC = ("init", "output_", "add_cross_attention", "bidirectional", "layerdrop")
_FROM_THE_TESTS = ("lfm2_moe",)  # whose defaults make no model
_UNSET = {"head_dim": 32, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}  # by some defaults
_OFF = {"sliding_window": 4, "clip_qkv": 1.0, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}
_FAR = ("attention_chunk_size", "floor_scale", "index_topk")  # lengths from which a rule holds


def tiny_settings(kind):
    """Of the text's config, with layers enough for each pattern of theirs."""
    config = (
        tiny_config(kind) if kind in _FROM_THE_TESTS else transformers.AutoConfig.for_model(kind)
    ).get_text_config()
    settings, layers = config.to_dict(), config.num_hidden_layers
    patterns = {name: x for name, x in settings.items() if isinstance(x, list) and len(x) == layers}
    firsts = [x.index(each) + 1 for x in patterns.values() for each in x if isinstance(each, str)]
    kept = min(max([_LAYERS, *firsts]), layers)
    settings |= {name: x[:kept] for name, x in patterns.items()}
    settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = kept
    if settings.get("per_layer_config"):
        settings["per_layer_config"] = {at: x for at, x in settings["per_layer_config"].items() if int(at) < kept}
    settings |= {name: size for name, size in _UNSET.items() if name in settings and settings[name] is None}
    family = FAMILIES.get(config.model_type, FAMILIES["llama"])
    twin.shrink(settings, config.attribute_map, family.twin_sizes)
    family.shrink_twin(settings)
    return type(config), settings


def moves(settings):
    """For each setting that is at 1 or off, a value that shows whether it is honoured."""
    for name, value in settings.items():
        if name in _GENERAL or any(part in name for part in _NOT_ARITHMETIC):
            continue
        if value is False or (value is None and name in _OFF):
            yield {name: _OFF.get(name, True)}
        elif value is not True and value == 1 and (isinstance(value, float) or "scal" in name or "mult" in name):
            yield {name: 1.5}
        elif value == 0 and isinstance(value, float):
            yield {name: 0.125}
    if len(set(kinds := settings.get("layer_types") or ())) == 1 and "sliding_window" in settings:
        yield {"layer_types": [("sliding_attention", "full_attention")[i % 2] for i in range(len(kinds))]}
    yield from ({name: 4} for name in _FAR if settings.get(name))
    if "llama_4_scaling_beta" in (rope := settings.get("rope_parameters") or {}):
        yield {"rope_parameters": rope | {"original_max_position_embeddings": 4}}


def build(config_kind, settings, attention="eager"):
    config = config_kind.from_dict(
        copy.deepcopy(settings), attn_implementation=attention, experts_implementation="eager"
    )
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"it still has {size} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            if x.is_floating_point() and (isinstance(x, torch.nn.Parameter) or "bias" in name):
                x.add_(torch.randn_like(x) * 0.1)
        assert model(torch.arange(3, 9)[None], use_cache=False).logits.isfinite().all()
    return model


@functools.lru_cache(1)
def tiny_models(kind):
    """With the defaults, and on eager attention with every move that the stock model accepts.

    There are none if it cannot be made small.
    """
    try:
        config_kind, settings = tiny_settings(kind)
        # SDPA drops a softcap in the oldest transformers.
        models = [build(config_kind, settings, "eager" if settings.get("attn_logit_softcapping") else None)]
    except Exception:
        return []
    for move in list(moves(settings)):
        try:
            models[1:], settings = [build(config_kind, settings | move)], settings | move
        except Exception:
            continue
    return models


def outcomes(model):
    """Left padding, training with the same dropout, and generation. A call that stock refuses gives nothing."""
    ids = torch.randint(3, twin.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) >= torch.tensor([[0], [3]])

    @torch.no_grad()
    def logits():
        return model.eval()(ids, attention_mask=mask.long(), use_cache=False).logits[mask]

    def training():
        torch.manual_seed(0)
        with torch.enable_grad():
            loss = model.train()(ids, labels=ids, use_cache=False).loss
            weights = [x for x in model.parameters() if x.requires_grad]
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return torch.cat([loss.view(1), *(x.flatten() for x in gradients)])

    def generation():
        options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.eval().generate(ids, attention_mask=mask.long(), **options).logits)

    return logits, training, generation


def compare(stock):
    """The patched model, once it has done all that the stock one can. None if `patch` refuses it."""
    random_state = torch.get_rng_state()
    try:
        patched = tilegym.patch(copy.deepcopy(stock))
    except ValueError as refusal:
        if "can be swapped" in str(refusal) or "not supported" in str(refusal):
            return None
        raise
    finally:
        assert torch.equal(random_state, torch.get_rng_state())
    for theirs, ours in zip(outcomes(stock), outcomes(patched), strict=True):
        try:
            expected = theirs()
        except Exception:
            continue
        error = relative_error(ours().nan_to_num(neginf=0), expected.nan_to_num(neginf=0))
        assert error < 2e-4, f"{ours.__name__} differs by {error:.1e}\n{tilegym.report(patched)}"
    return patched


@functools.cache
def count(kind):
    """The parts that are swapped in a type with its defaults, and whether it generates on the engine."""
    with tilegym.use_backend("pytorch"):
        patched = [compare(model) for model in tiny_models(kind)]
    if not patched or patched[0] is None:
        return None
    support, parts = support_of(patched[0].config), tilegym.report(patched[0]).parts
    is_on_engine = any(part.name == "fast_generate" and part.swapped and not part.notes for part in parts)
    assert is_on_engine == (support.off_the_engine is None), tilegym.report(patched[0])
    if kind not in FAMILIES and hasattr(whole := transformers.AutoConfig.for_model(kind), "text_config"):
        # The tiny model was its text model alone, whose head a checkpoint does not have.
        support = support_of(whole)
    return support.swapped, support.off_the_engine is None


def page():
    counted = {kind: count(kind) for kind in TYPES if tiny_models(kind)}
    uncounted = textwrap.fill(", ".join(kind for kind in TYPES if kind not in counted), 120, break_on_hyphens=False)
    taken = {kind: found for kind, found in counted.items() if found}
    rows = [(f"`{kind}`", ", ".join(parts), "yes" if is_fast else "") for kind, (parts, is_fast) in taken.items()]
    table = "\n".join(f"| {' | '.join(row)} |" for row in [("Type", "Swapped", "Engine"), ("---",) * 3, *rows])
    version, fast = transformers.__version__, sum(is_fast for _, is_fast in taken.values())
    return f"""# Model types

Of the {len(TYPES)} causal-LM types in transformers {version}, [`patch`](models.md) takes these {len(taken)}, \
and {fast} generate on the engine.
`tilegym info MODEL` answers for one checkpoint. `python -m tests.transformers.census` holds a tiny model of each
type to the stock one, on the CPU, and writes this page.

{table}

The census has no tiny model of these, so `patch` takes or refuses each by
[its own checks](models.md#models-with-no-file) alone:
{uncounted}."""


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(page())
