"""Granite with experts."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.feed_forward import Experts, Router
from tilegym.transformers.families.granite import Granite

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class GraniteMoe(Granite):
    name, prefix = "granitemoe", "GraniteMoe"
    feed_forward = "block_sparse_moe"

    def read_experts(self, read: "Reader", block: Any) -> Experts:
        """The softmax of the top logits is the top of the softmax, normalised."""
        router = read.of_kind(block.router, "TopKRouter")
        return read.experts(block.experts, Router(read.bare_projection(router), router.top_k, (("normalize", True),)))


FAMILY = GraniteMoe()
