"""A patched model trains as the stock one does: the same loss, and the same gradient for every weight."""

import contextlib
import copy
import inspect
import pickle

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import scatter_gather
from torch.profiler import profile

import tilegym
from tests.helpers import DEVICE, ON_GPU, on_each_language, tensor
from tests.transformers.models import (
    LARGE_GEMMA4,
    assert_same,
    assert_same_gradients,
    declined,
    each_family,
    each_family_if_thorough,
    gradients,
    layer_ops,
    on_kernels_alone,
    stock_and_patched,
    tiny_model,
    tokens,
)
from tilegym.testing import relative_error
from tilegym.testing.cubins import collect_launches
from tilegym.transformers import masks, mlps

pytestmark = pytest.mark.usefixtures("training")


def trainees(family, **options):
    return [model.train() for model in stock_and_patched(family, **options)]


def labelled(*shape):
    ids = tokens(*shape)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(shape[-1], device=DEVICE) % 3 == 2, -100)}


def assert_trains_alike(stock, patched, but=(), **inputs):
    """Returns the ops that ran."""
    expected = stock(**inputs).loss
    with on_kernels_alone(but) as calls:
        loss = patched(**inputs).loss
        torch.autograd.backward((expected, loss))
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)
    return {op for op, _ in calls}


@on_each_language
@each_family
def test_a_padded_batch(family):
    inputs, mask = labelled(2, 9), torch.arange(9, device=DEVICE) < tensor([[9], [6]])
    inputs["labels"].masked_fill_(~mask, -100)
    stock, patched = trainees(family)
    ran = assert_trains_alike(stock, patched, declined(family), **inputs, attention_mask=mask.long())
    assert ran == {"fused_linear_cross_entropy", *layer_ops(family)}


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_packed_documents_need_no_dense_mask(family):
    positions, saved = torch.arange(19, device=DEVICE) % tensor([[7], [12]]), []
    stock, patched = trainees(family)
    inputs = {**labelled(2, 19), "position_ids": positions, "use_cache": False}
    assert_trains_alike(stock, patched, **inputs)
    with (
        on_kernels_alone(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x),
    ):
        patched(**inputs)
    assert saved
    assert all(shape[-2:] != (19, 19) for shape in saved)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("gemma3_text", {"final_logit_softcapping": 1.5}),
        ("gemma3", {"final_logit_softcapping": 1.5}),  # which its head does not apply
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("gemma4", {}),
        ("gemma4_text", LARGE_GEMMA4),
        ("qwen2_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
    ids=str,
)
def test_softcaps_tied_embeddings_and_auxiliary_losses(family, options):
    assert_trains_alike(*trainees(family, **options), **labelled(2, 9))


@pytest.mark.parametrize("padding", [None, 0])
def test_a_tied_embedding_adds_its_gradient_into_the_heads(padding):
    models = stock, patched = trainees("qwen2", tie_word_embeddings=True, pad_token_id=padding)
    ids, seen = tensor([[5, 0, 96, 5, 5], [7, 0, 5, 96, 3]]), []
    for model in models:
        model.model.embed_tokens.register_forward_hook(
            lambda _, args, out: seen.append(out.grad_fn.name()) or out.mul_(2)
        )
    assert_trains_alike(stock, patched, input_ids=ids, labels=ids)
    assert seen == ["EmbeddingBackward0", "_TiedBackward"]
    assert len(patched.model.embed_tokens._forward_hooks) == 1
    for model in models:  # without the head, and then with it over the same graph
        model.zero_grad()
        outputs = model(ids, labels=ids, output_hidden_states=True)
        outputs.hidden_states[1].square().mean().backward(retain_graph=True)
        outputs.loss.backward()
    assert_same_gradients(patched, stock)


def test_a_tied_embedding_keeps_the_gradient_of_a_lookup_from_other_code(monkeypatch):
    models, lookup = trainees("llama", tie_word_embeddings=True), F.embedding
    monkeypatch.setattr(F, "embedding", lambda *args: 2 * lookup(*args))
    assert_trains_alike(*models, **labelled(2, 9))


def test_a_tied_embedding_has_second_derivatives_on_the_reference():
    models, inputs = trainees("llama", tie_word_embeddings=True), labelled(2, 9)
    for model in models:
        with tilegym.use_backend("pytorch"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(model(**inputs).loss, model.lm_head.weight, create_graph=True)
            slope.square().sum().backward()
    assert_same_gradients(*reversed(models))


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_long_batch_projects_q_k_and_v_at_once(family, monkeypatch):
    (stock, patched), widths, linear = trainees(family), [], F.linear
    inputs = {**labelled(2, 64), "use_cache": False}
    assert_trains_alike(stock, patched, **inputs)
    monkeypatch.setattr(F, "linear", lambda *args: widths.append(args[1].shape[0]) or linear(*args))
    with on_kernels_alone():
        patched(**inputs)
    assert widths == [64 + 32 + 32, 64, 64] * 2  # then o_proj and down_proj
    assert_same(*(torch.stack(model(**inputs, output_attentions=True).attentions) for model in (patched, stock)))


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_a_step_never_waits_for_the_device(family):
    (_, model), inputs = trainees(family), {**labelled(2, 9), "use_cache": False}
    with on_kernels_alone(), profile(acc_events=True) as profiler, contextlib.ExitStack() as stack:
        if not ON_GPU:  # the emulator reads values all the time
            stack.enter_context(collect_launches(90))
        model(**inputs).loss.backward()
    names = {event.name for event in profiler.events()}
    assert "GatedLinearBackward" in names
    assert not names & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512, **LARGE_GEMMA4}),
        ("deepseek_v2", {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}),
    ],
    ids=["gemma4", "deepseek_v2"],
)
def test_real_head_widths_train_on_the_kernels(family, options):
    stock = tiny_model(family, **options).train()
    for name, weight in stock.named_parameters():
        if "q_norm" in name:  # Gemma 4 does not scale its scores, and on such large ones fp32 itself errs by 1e-4
            weight.data *= weight.numel() ** -0.5
    patched = tilegym.patch(copy.deepcopy(stock))
    assert not tilegym.report(patched)["attention"].notes
    assert "attention" in assert_trains_alike(stock, patched, **labelled(2, 9))


def test_the_report_names_heads_too_wide_for_the_kernels():
    _, patched = trainees("gemma4_text", global_head_dim=520, **LARGE_GEMMA4)
    assert tilegym.report(patched)["attention"].notes == ("attention trains on the reference",)
    with tilegym.use_backend("cutile"), tilegym.record_calls() as calls:
        patched(**labelled(1, 5))
    assert calls["attention", "pytorch"] == calls["attention", "cutile"] == 1


def test_mixtrals_jitter_changes_a_norms_result_in_place():
    models, inputs = trainees("mixtral", router_jitter_noise=0.2), labelled(2, 9)
    for model in models:
        torch.manual_seed(1)
        with tilegym.use_backend("cutile"):
            model(**inputs).loss.backward()
    assert_same_gradients(*reversed(models))


def test_shift_labels_and_another_ignore_index():
    shifted = tokens(2, 9)
    assert_trains_alike(*trainees("llama"), **labelled(2, 9), shift_labels=shifted, ignore_index=int(shifted[0, 0]))


@pytest.mark.parametrize("count", [int, tensor], ids=["int", "tensor"])
def test_micro_batches_add_up_to_the_joint_batch(count):
    (stock, patched), ids = trainees("qwen2"), tokens(2, 10)
    labels = ids.clone()
    labels[0, 4:] = -100  # 3 targets and 9
    expected = stock(ids, labels=labels).loss
    with on_kernels_alone():
        losses = [patched(ids[[i]], labels=labels[[i]], num_items_in_batch=count(12)).loss for i in range(2)]
    for loss in (expected, *losses):
        loss.backward()
    assert_same(sum(losses), expected)
    assert_same_gradients(patched, stock)


@on_each_language
@pytest.mark.parametrize("count", [None, 0, "tensor"])
@pytest.mark.parametrize("head", ["fused", "hooked"])
def test_a_batch_with_no_label_has_no_gradient(head, count):
    (_, model), ids = trainees("gemma2"), tokens(2, 5)
    if head == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    with on_kernels_alone():
        labels = torch.full_like(ids, -100)
        model(ids, labels=labels, num_items_in_batch=tensor(0) if count == "tensor" else count).loss.backward()
    assert len(gradients(model)) == len(list(model.parameters()))
    assert not any(gradient.any() for gradient in gradients(model).values())


@pytest.mark.skipif(ON_GPU, reason="a device-side assert would end the process; tests/ops/test_loss.py starts one")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_label_past_the_vocabulary_stops_the_run(compiles):
    (_, model), ids = trainees("llama"), tokens(1, 5)
    torch.compiler.reset()
    with pytest.raises((ValueError, RuntimeError), match="target: expected classes"):
        (torch.compile(model, backend="aot_eager") if compiles else model)(ids, labels=torch.full_like(ids, 97))


def test_data_parallel_gathers_the_outputs(monkeypatch):
    (_, model), inputs = trainees("llama"), labelled(1, 5)
    if not ON_GPU:  # PyTorch gathers tensors only from GPUs
        monkeypatch.setattr(scatter_gather.Gather, "apply", lambda device, dim, *losses: torch.stack(losses))
    outputs = [model(**inputs, use_cache=False) for _ in range(2)]
    gathered = scatter_gather.gather(outputs, 0)
    assert gathered.loss.tolist() == [outputs[0].loss.item()] * 2
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        list(gathered.logits)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits[:, :-1],
        lambda logits: logits.argmax(-1),
        lambda logits: logits.shape,
        lambda logits: logits / 2,
        lambda logits: F.log_softmax(logits, -1),
        lambda logits: torch.cat([logits]),
    ],
)
def test_reading_skipped_logits_names_the_switch(read):
    _, model = trainees("gemma2")
    inputs = labelled(1, 5)
    for logits in (model(**inputs).logits, model(**inputs)["logits"], model(**inputs, return_dict=False)[1]):
        with pytest.raises((RuntimeError, AttributeError), match=r"tilegym\.patch\(model, fused_loss=False\)"):
            read(logits)


def test_evaluation_no_labels_and_the_switch_keep_the_logits():
    (stock, patched), inputs = trainees("qwen2"), labelled(1, 5)
    expected = stock(**inputs).logits
    assert_same(patched(inputs["input_ids"]).logits, expected)
    assert_same(patched.eval()(**inputs).logits, expected)
    assert_same(tilegym.patch(patched.train(), fused_loss=False)(**inputs).logits, expected)
    assert tilegym.report(patched)["fused_loss"].notes == ("not switched on",)


def test_the_signature_is_the_stock_one():
    stock, patched = trainees("qwen2")
    assert list(inspect.signature(patched.forward).parameters) == list(inspect.signature(stock.forward).parameters)


def test_a_loss_function_of_ones_own_is_called():
    _, model = trainees("llama")
    model.loss_function = lambda logits, **_: logits.square().sum()
    outputs = model(**labelled(1, 5))
    assert outputs.loss == outputs.logits.square().sum()
    assert "loss_function of its own" in str(tilegym.report(model))


def test_hidden_states_and_hooks_on_norms_still_work():
    models, inputs = trainees("gemma2"), labelled(1, 6)
    for model in models:
        model.model.layers[1].pre_feedforward_layernorm.register_forward_hook(lambda _, args, out: 2 * out)
    assert_trains_alike(*models, **inputs)
    assert_same(*(torch.stack(model(**inputs, output_hidden_states=True).hidden_states) for model in models))


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["gate_proj", "v_proj", "lm_head"]], ids=str)
def test_lora(targets, patch_first):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        )

    base = tiny_model("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False).train()
    stock = adapted(copy.deepcopy(base))
    patched = adapted(tilegym.patch(base)) if patch_first else tilegym.patch(adapted(base))
    ran = assert_trains_alike(stock, patched, **labelled(2, 9))
    assert ("cross_entropy" if "lm_head" in targets else "fused_linear_cross_entropy") in ran


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_gradient_checkpointing(family, reentrant):
    (stock, patched), inputs, runs = trainees(family), labelled(2, 9), []
    patched.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    patched.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_trains_alike(stock, patched, **inputs, use_cache=False)
    assert len(runs) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_use_backend_with_backward_after_the_block(reentrant):
    (stock, patched), inputs = trainees("gemma2"), labelled(2, 9)
    patched.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    with tilegym.use_backend("pytorch"):
        loss = patched(**inputs).loss
    torch.autograd.backward((loss, stock(**inputs).loss))
    assert_same_gradients(patched, stock)


@each_family_if_thorough
def test_autocast(family):
    # The tiny delta rule puts out rows near 0. A small epsilon would let their norm magnify rounding tenfold or more.
    steadier = {"rms_norm_eps": 0.01} if family == "qwen3_5_text" else {}
    (stock, patched), inputs = trainees(family, num_experts_per_tok=4, **steadier), labelled(2, 24)
    exact = copy.deepcopy(stock)
    exact(**inputs).loss.backward()
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels_alone(but=declined(family)):
        losses = [model(**inputs).loss for model in (stock, patched)]
    torch.autograd.backward(losses)
    flat = [torch.cat([x.flatten() for x in gradients(model).values()]) for model in (patched, stock, exact)]
    assert flat[0].dtype == torch.float32
    telling = 0.6 if family == "gemma4_text" else 0.2  # there the stock model errs more
    assert relative_error(flat[0], flat[2]) < 2 * relative_error(flat[1], flat[2]) < telling


def test_accelerates_mixed_precision_wrapper_comes_and_goes():
    (_, model), inputs = trainees("llama"), labelled(1, 6)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    wrapped = accelerator.prepare(model)(**inputs)
    signature, twin = inspect.signature(model.forward), copy.deepcopy(model)
    twin(**inputs).loss.backward()
    plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**inputs)
    assert 0 < relative_error(wrapped.loss, plain.loss) < 0.02
    assert not torch.is_tensor(wrapped.logits)
    assert "attention_mask" in signature.parameters
    assert gradients(twin)
    assert not gradients(model)
    assert_same(pickle.loads(pickle.dumps(model))(**inputs).loss, plain.loss)
    assert torch.is_tensor(tilegym.unpatch(model)(**inputs).logits)


def test_a_pass_on_fake_tensors_leaves_nothing_behind():
    masks.no_padding.cache_clear()
    models, inputs = trainees("qwen2"), {**labelled(2, 9), "use_cache": False}
    with FakeTensorMode(allow_non_fake_inputs=True):
        models[1](**inputs)
    assert_trains_alike(*models, **inputs)
    assert type(masks.no_padding(inputs["labels"].device)) is torch.Tensor


def test_a_hook_may_change_the_gated_rows_in_place():
    models = trainees("gemma2")
    for model in models:
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, args: (args[0].mul_(2),))
    assert_trains_alike(*models, **labelled(2, 9))


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        ("qwen2", "inductor"),
        *(pytest.param(x, "aot_eager", marks=pytest.mark.thorough) for x in ("gemma2", "qwen3_moe")),
    ],
)
def test_compiles_to_one_graph_and_then_takes_one_more_row(family, compiler, monkeypatch):
    monkeypatch.setenv("DISABLE_FALLBACK", "1")
    stock, patched = trainees(family)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=compiler)
    for batch in (2, 3):
        inputs = {**labelled(batch, 9), "use_cache": False}
        with tilegym.use_backend("cutile"):
            outputs, expected = compiled(**inputs), stock(**inputs).loss
        torch.autograd.backward((outputs.loss, expected))
        assert not torch.is_tensor(outputs.logits)
        assert_same(outputs.loss, expected)
        assert_same_gradients(patched, stock)


@pytest.mark.usefixtures("training")
def test_an_mlp_of_an_awkward_width_is_padded_for_many_rows(monkeypatch):
    monkeypatch.setattr(mlps, "_PADS_ON", (DEVICE,))
    stock = tiny_model("llama", intermediate_size=20, mlp_bias=True)
    for bias in (x for name, x in stock.named_parameters() if name.endswith("bias")):
        torch.nn.init.normal_(bias)
    patched, x, widths = tilegym.patch(copy.deepcopy(stock)), torch.randn(2, 512, stock.config.hidden_size), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: widths.update(kept.shape) or kept, lambda kept: kept):
        actual = patched.model.layers[0].mlp(x.to(DEVICE))
    expected = stock.model.layers[0].mlp(x.to(DEVICE))
    torch.autograd.backward([actual.square().mean(), expected.square().mean()])
    assert widths & {20, 24} == {24}
    assert_same(actual, expected)
    assert_same_gradients(patched.model.layers[0].mlp, stock.model.layers[0].mlp)
