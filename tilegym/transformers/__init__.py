"""Swapping tilegym's ops into transformers models. transformers itself is imported when a model is patched."""

from typing import TYPE_CHECKING, Any

from tilegym.transformers.patching import patch, unpatch
from tilegym.transformers.quantizers import packed_experts, packed_mxfp4
from tilegym.transformers.reporting import PartReport, Report, report

__all__ = [
    "PartReport",
    "Report",
    "packed_experts",
    "packed_mxfp4",
    "patch",
    "report",
    "unpatch",
]

if TYPE_CHECKING:  # `compat.paths` adds NVIDIA's names to this module

    def __getattr__(name: str) -> Any: ...
