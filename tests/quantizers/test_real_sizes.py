"""On a GPU: a 7B model's memory, and a trained model's perplexity."""

import gc
import math
import statistics
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import generate_fast
from tests.helpers import dev_module
from tests.quantizers.checkpoints import SCHEMES, bitsandbytes_config, compress, load_from
from tilegym.bench.models import load_config

_BY_64 = {"num_bits": 4, "strategy": "group", "group_size": 64}  # SmolLM2 is 576 wide
SMOL_SCHEMES = {
    "w4a16": {"weights": _BY_64},
    "w4a16-asymmetric": {"weights": _BY_64 | {"symmetric": False}},
    "w8a16": SCHEMES["w8a16"],
    "fp8-dynamic": SCHEMES["fp8-dynamic"],
}


def random_4_bit_model(name, shape):
    """No dense copy of it is ever on the GPU."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(load_config(shape), dtype=torch.bfloat16).eval()
    layers = {path: layer for path, layer in model.named_modules() if path.endswith("_proj")}
    if name == "w4a16":
        library, quantization = dev_module("compressed_tensors"), dev_module("compressed_tensors.quantization")
        config = quantization.QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"])
        quantization.apply_quantization_config(model, config)
        library.ModelCompressor.from_pretrained_model(model).compress_model(model)
    else:
        for path in layers:
            model.set_submodule(path, torch.nn.Identity())
    for key, x in model.to_empty(device="cuda").named_parameters():
        if key.endswith("weight_shape"):
            x.data.copy_(torch.tensor([(layer := layers[key.rpartition(".")[0]]).out_features, layer.in_features]))
        elif x.is_floating_point():
            x.data.normal_(1.0 if "norm" in key else 0.0, 0.004)
        else:
            x.data.random_(-(2**31), 2**31)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    for path, layer in layers.items() if name == "nf4" else ():
        sizes = (layer.in_features, layer.out_features, layer.bias is not None)
        packed = dev_module("bitsandbytes").nn.Linear4bit(*sizes, torch.bfloat16, quant_type="nf4", device="cuda")
        model.set_submodule(path, packed.bfloat16().to("cuda").eval())
    return model


@pytest.mark.large
@pytest.mark.parametrize("name", ["nf4", "w4a16"])
def test_a_4_bit_7b_needs_a_tenth_more_than_its_checkpoint(name):
    gc.collect()
    before, model = torch.cuda.memory_allocated(), random_4_bit_model(name, "Qwen2-7B")
    size, config = sum(x.nbytes for x in model.state_dict().values()), model.config
    assert size < 6e9
    torch.cuda.reset_peak_memory_stats()
    ids, new = torch.randint(config.vocab_size, (1, 1024), device="cuda"), 32
    with torch.no_grad():
        tilegym.patch(model)(ids, logits_to_keep=1, use_cache=False)
    for _ in range(3):
        generate_fast(model, input_ids=ids, max_new_tokens=new, min_new_tokens=new)
    head_dim = config.hidden_size // config.num_attention_heads
    cache = (ids.numel() + new) * config.num_hidden_layers * 2 * config.num_key_value_heads * head_dim * 2
    peak = torch.cuda.max_memory_allocated() - before
    print(f"{name}: {(peak - cache) / size:.3f} times the checkpoint's {size / 1e9:.2f} GB, and the cache")
    assert peak <= 1.1 * size + cache


def perplexity_of_a_pass(model, ids):
    with torch.no_grad():
        return math.exp(model(ids, labels=ids).loss)


def perplexity_while_decoding(model, ids):
    losses = []

    def force(so_far, scores):
        wanted = ids[:, so_far.shape[1], None]
        losses.append(-scores.log_softmax(-1).gather(1, wanted))
        return torch.full_like(scores, -math.inf).scatter(1, wanted, 0.0)

    options = {"max_new_tokens": ids.shape[1] - 1, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    generate_fast(model, input_ids=ids[:, :1], logits_processor=[force], **options)
    return math.exp(torch.cat(losses).mean())


def perplexity_row_by_row(model, ids):
    return statistics.geometric_mean(perplexity_while_decoding(model, row) for row in ids.split(1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nf4", "nf4-double", "fp4", *SMOL_SCHEMES])
def test_perplexity_is_the_librarys(name, smol, tmp_path):
    tokenizer, dense = smol
    text = "\n".join(topics[topic] for topic in ("objects", "execmodel", "specialnames", "exceptions", "compound"))
    ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0, :16384].view(16, -1).to(dense.device)
    options = {} if name in SMOL_SCHEMES else {"quantization_config": bitsandbytes_config(name)}
    if options:
        dense.save_pretrained(tmp_path)
    else:
        compress(dense.cpu(), tmp_path, {"all": {"targets": ["Linear"], **SMOL_SCHEMES[name]}})
    stock, model = (load_from(tmp_path, torch.bfloat16, **options) for _ in range(2))
    assert tilegym.report(tilegym.patch(model))["quantized"].notes == ()
    # A change in a last bit rounds some FP8 activations the other way. That noise needs many tokens to average out.
    for what, perplexity, rows in (
        ("a pass", perplexity_of_a_pass, ids),
        ("16 rows", perplexity_while_decoding, ids),
        ("1 row", perplexity_row_by_row, ids if name == "fp8-dynamic" else ids[:1]),
    ):
        ours, theirs = perplexity(model, rows), perplexity_of_a_pass(stock, rows)
        print(f"{name}, {what}: {ours:.3f}, which is {ours / theirs:.4f} of stock's")
        assert ours == pytest.approx(theirs, rel=0.005)
