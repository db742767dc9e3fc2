"""NVIDIA's path to its MLP classes."""

from tilegym.ops import PartiallyFusedGEGLUMLP, PartiallyFusedSwiGLUMLP

__all__ = ["PartiallyFusedGEGLUMLP", "PartiallyFusedSwiGLUMLP"]
