"""GPTQ and AWQ. gptqmodel has no wheel, so its layers have stand-ins. The last test uses it where it is installed."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tilegym
from tests.generation.helpers import both, prompt, why_not_fast
from tests.helpers import DEVICE
from tests.quantizers.checkpoints import dense_model, load_from
from tests.quantizers.test_adapters import with_the_same_adapter
from tests.transformers.models import assert_same, tokens
from tilegym import ops
from tilegym.testing import relative_error
from tilegym.transformers.quantizers import libraries

pytestmark = pytest.mark.usefixtures("reference")

GROUP, AWQ_COLUMNS = 64, (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, from the lowest


def words(codes, bits, order=None):
    """Along the last dimension."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., source] << bits * place for place, source in enumerate(order or range(32 // bits))).int()


def quantize(layer, method, bits=4, zeros_less=0):
    """Gives the layer random quantised weights, and returns them as a checkpoint's tensors."""
    n, k = layer.weight.shape
    codes, zeros = (
        torch.randint(2**bits, (k, n)),
        torch.randint(2 ** (bits - 1) - 2, 2 ** (bits - 1) + 2, (k // GROUP, n)),
    )
    scales, groups = ((1 + torch.rand(zeros.shape)) / 2**bits / 6).half(), torch.arange(k) // GROUP
    layer.weight.data = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
    tensors = {"scales": scales}
    if layer.bias is not None:
        tensors["bias"], layer.bias.data = layer.bias.data.half(), layer.bias.data.half().float()
    if method == "awq":
        return tensors | {"qweight": words(codes, 4, AWQ_COLUMNS), "qzeros": words(zeros, 4, AWQ_COLUMNS)}
    packed = {"qweight": words(codes.T, bits).T.contiguous(), "qzeros": words(zeros - zeros_less, bits)}
    return tensors | packed | {"g_idx": groups.int()}


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def twin_and_stand_in(kind, bits=4):
    twin = dense_model("qwen2")
    model = copy.deepcopy(twin)
    layer_kind = type(kind, (torch.nn.Module,), {"__module__": "gptqmodel.nn_modules.qlinear.stand_in"})
    for name, dense in projections(twin).items():
        layer = layer_kind()
        vars(layer).update(bits=bits, group_size=GROUP, adapter=None)
        layer.in_features, layer.out_features = dense.in_features, dense.out_features
        for key, x in ({"bias": None} | quantize(dense, "awq" if "Awq" in kind else "gptq", bits)).items():
            layer.register_buffer(key, x)
        model.set_submodule(name, layer)
    return twin.to(DEVICE), model.to(DEVICE)


@pytest.mark.parametrize(("kind", "bits"), [("TorchLinear", 4), ("TritonV2Linear", 8), ("AwqGEMMLinear", 4)])
def test_layers_in_the_checkpoints_layout(kind, bits):
    (twin, model), ids = twin_and_stand_in(kind, bits), tokens(2, 5)
    assert_same(tilegym.patch(model)(ids).logits, twin(ids).logits)
    both(twin, model, **prompt(3, 6), max_new_tokens=3)
    for each in (twin, model):  # the engine has a copy of an fp16 bias
        each.model.layers[0].self_attn.v_proj.bias.data *= 4
    both(twin, model, **prompt(3, 6), max_new_tokens=3)


@pytest.mark.parametrize("kind", ["MarlinLinear", "MacheteLinear", "ExllamaV2Linear", "AwqMarlinLinear", "ParoLinear"])
def test_layers_that_repack_are_never_read(kind):
    model = tilegym.patch(twin_and_stand_in(kind)[1])
    row = tilegym.report(model)["quantized"]
    assert (row.swapped, row.notes) == (0, (f"left to gptqmodel: a layer is a {kind}, which has a layout of its own",))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layer: layer.g_idx.copy_(layer.g_idx.flip(0)), "activation order"),
        (lambda layer: setattr(layer, "bits", 3), "3 bits"),
        (lambda layer: setattr(layer, "online_full_had", True), "rotation"),
        (lambda layer: setattr(layer, "in_features", 120), "padded"),
        (lambda layer: setattr(layer, "qzeros", layer.qzeros[:1]), "laid out in another way"),
    ],
)
def test_other_variants_are_named(change, cause):
    model = twin_and_stand_in("TorchLinear")[1]
    change(model.model.layers[1].mlp.up_proj)
    assert cause in why_not_fast(tilegym.patch(model))
    assert cause in tilegym.report(model)["quantized"].notes[0]


def test_an_order_that_is_loaded_later_is_noticed():
    model = tilegym.patch(twin_and_stand_in("TorchLinear")[1])
    groups = model.model.layers[1].mlp.up_proj.g_idx
    groups.copy_(groups.flip(0))
    assert "activation order" in why_not_fast(model)


@pytest.mark.parametrize(("layout", "bits"), [("gptq", 4), ("gptq", 8), ("gptq_v2", 4), ("gemm", 4)])
def test_gptqmodel_itself(layout, bits, tmp_path):
    pytest.importorskip("gptqmodel")
    method, twin = "awq" if layout == "gemm" else "gptq", dense_model("qwen2")
    tensors = {name: x for name, x in twin.state_dict().items() if "_proj" not in name}
    for name, layer in projections(twin).items():
        tensors |= {f"{name}.{key}": x for key, x in quantize(layer, method, bits, int(layout == "gptq")).items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": method, "bits": bits, "group_size": GROUP, "format": layout, "sym": False}
    (tmp_path / "config.json").write_text(json.dumps(twin.config.to_dict() | {"quantization_config": quantization}))
    config = (
        transformers.GPTQConfig(4, backend="torch") if method == "gptq" else transformers.AwqConfig(backend="torch_awq")
    )
    model, ids = load_from(tmp_path, torch.float16, quantization_config=config), tokens(2, 5)
    with torch.compiler.set_stance("force_eager"):
        expected = model(ids).logits
    assert relative_error(tilegym.patch(model)(ids).logits, expected) < 1e-2
    for name, layer in projections(twin.to(DEVICE)).items():
        assert torch.equal(
            ops.dequantize(libraries.read(model.get_submodule(name)).weight, torch.float32), layer.weight
        )
    twin, model = with_the_same_adapter(twin, model)
    given = {**prompt(5), "max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    assert relative_error(model.generate(**given).logits[0], twin.generate(**given).logits[0]) < 2e-2
    assert not why_not_fast(model)
