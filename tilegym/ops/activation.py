"""NVIDIA's path to its activations."""

from tilegym.ops import geglu, gelu, relu

__all__ = ["geglu", "gelu", "relu"]
