"""A program that was written without tilegym. It imports it only at the end, to print what became of its models."""

import json
import multiprocessing
import os
import sys

import torch
import transformers
from transformers import AutoModelForCausalLM


def swapped(model):
    import tilegym

    return [part.name for part in tilegym.report(model).parts if part.swapped]


def show(name, value):
    os.write(1, f"{json.dumps([name, value])}\n".encode())


def train(folder):
    model, tokens = AutoModelForCausalLM.from_pretrained(f"{folder}/llama").train(), torch.arange(2, 10)[None]
    outputs = model(tokens, labels=tokens)
    outputs.loss.backward()
    has_logits = isinstance(outputs.logits, torch.Tensor)
    answer = model.eval().generate(tokens, max_new_tokens=3, do_sample=False).tolist()
    show(f"rank {os.environ.get('RANK')}", [swapped(model), outputs.loss.item(), has_logits, answer])


def spawn(folder):
    child = multiprocessing.get_context("spawn").Process(target=train, args=(folder,))
    child.start()
    child.join()
    sys.exit(child.exitcode)


def every_way(folder):
    train(folder)
    config = transformers.AutoConfig.from_pretrained(f"{folder}/llama")
    show("from_config", swapped(AutoModelForCausalLM.from_config(config)))
    show("constructor", swapped(transformers.LlamaForCausalLM(config)))
    show("with info", swapped(AutoModelForCausalLM.from_pretrained(f"{folder}/llama", output_loading_info=True)[0]))
    composite = transformers.AutoConfig.from_pretrained(f"{folder}/gemma3")
    show("composite", swapped(transformers.Gemma3ForConditionalGeneration(composite)))
    unsupported = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    show("unsupported", list(transformers.MambaForCausalLM(unsupported)(torch.tensor([[1, 2]])).logits.shape))

    import tilegym

    model = AutoModelForCausalLM.from_pretrained(f"{folder}/llama")
    show("patched again", swapped(tilegym.patch(model, mlp=False)))
    show("unpatched", swapped(tilegym.unpatch(model)))
    tilegym.transformers.apply_tilegym_kernel_to_llama(swiglu=False)
    show("nvidia, loaded", swapped(AutoModelForCausalLM.from_pretrained(f"{folder}/llama")))
    show("nvidia, from_config", swapped(AutoModelForCausalLM.from_config(config)))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
