import torch

from tests.helpers import dev_module


def adapted(model, **options):
    peft = dev_module("peft")
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def fused_nodes(loss):
    """A whole layer's counts as the three that it stands for."""
    return _node_names(loss).count("_AdaptedBackward") + 3 * whole_layers(loss)


def whole_layers(loss):
    return _node_names(loss).count("_AdaptedLayerBackward")


def nodes_of(loss):
    seen, pending = set(), [loss.grad_fn]
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _node_names(loss):
    return [node.name() for node in nodes_of(loss)]
