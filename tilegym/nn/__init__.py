"""Thin torch modules over `tilegym.ops`, for people who write their own models."""

from tilegym.nn._modules import FusedLinearCrossEntropyLoss, GatedMLP, RMSNorm

__all__ = ["FusedLinearCrossEntropyLoss", "GatedMLP", "RMSNorm"]
