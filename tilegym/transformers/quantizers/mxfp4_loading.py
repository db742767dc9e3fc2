"""Loading gpt-oss with its experts packed, through transformers' registry of quantisers."""

from typing import Any

import transformers
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationMethod

from tilegym.transformers.quantizers.completeness import check_filled
from tilegym.transformers.quantizers.mxfp4 import PackedExperts

_METHOD = "tilegym_mxfp4"
_REMEDY = "load it without packed_mxfp4()"


class Mxfp4Config(transformers.Mxfp4Config):
    """transformers takes options only from a config whose class has the name of the checkpoint's."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False}


@register_quantizer(_METHOD)
class PackedMxfp4Quantizer(HfQuantizer):
    def __init__(self, quantization_config: Any, pre_quantized: bool = True) -> None:
        if not pre_quantized:
            raise ValueError("packed_mxfp4() loads an MXFP4 checkpoint, and this one is not quantised")
        quantization_config.quant_method = QuantizationMethod.MXFP4  # so what is saved is an ordinary checkpoint
        super().__init__(quantization_config)

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        skipped = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and should_convert_module(name, skipped):
                model.set_submodule(name, PackedExperts(module))
        if not any(isinstance(module, PackedExperts) for module in model.modules()):
            raise ValueError(f"the checkpoint's config names no quantised experts of gpt-oss; {_REMEDY}")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        check_filled(model, PackedExperts, _REMEDY)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Adapters are, through the experts."""
        return True
