"""Thin torch modules and functions over `tilegym.ops`, for people who write their own models."""

from tilegym.nn import functional
from tilegym.nn._modules import FusedLinearCrossEntropyLoss, GatedMLP, RMSNorm

__all__ = ["FusedLinearCrossEntropyLoss", "GatedMLP", "RMSNorm", "functional"]
