"""VaultGemma: Gemma 2 with no norms after its branches."""

from typing import TYPE_CHECKING, Any

from tilegym.engine.layers import Layer
from tilegym.transformers.families.gemma2 import Gemma2

if TYPE_CHECKING:
    from tilegym.transformers.generation.reader import Reader


class VaultGemma(Gemma2):
    name, prefix = "vaultgemma", "VaultGemma"

    def read_layer(self, read: "Reader", layer: Any, index: int) -> Layer:
        read.check_layer(layer, is_swapped=True)
        first, second = read.norm(layer.input_layernorm), read.norm(layer.pre_feedforward_layernorm)
        return Layer(first, self.read_mixer(read, layer, index), None, second, self.read_mlp(read, layer.mlp), None)


FAMILY = VaultGemma()
