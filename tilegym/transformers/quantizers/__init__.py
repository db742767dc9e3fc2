"""Quantised layers as their libraries hold them: a file per library, read into views of the checkpoint's tensors.

No such library is ever imported. Its classes are known by name.
"""

from typing import Any


def packed_mxfp4() -> Any:
    """A `quantization_config` for `from_pretrained`, with which gpt-oss's experts stay as its checkpoint has them.

    transformers itself would widen them to bf16, or reorder them for kernels from the Hub. Loaded this way, they run on
    tilegym's ops whether the model is patched or not.

    Returns:
        A config to pass as `from_pretrained(name, quantization_config=config)`.

    Example:
        >>> config = tilegym.transformers.packed_mxfp4()
    """
    from tilegym.transformers.quantizers.mxfp4_loading import Mxfp4Config  # imports transformers

    return Mxfp4Config()


def packed_experts() -> Any:
    """A `quantization_config` for `from_pretrained`, with which a compressed-tensors checkpoint's experts stay packed.

    transformers itself would widen them. Loaded this way, they run on tilegym's ops whether the model is patched or
    not.

    Returns:
        A config to pass as `from_pretrained(name, quantization_config=config)`.

    Example:
        >>> config = tilegym.transformers.packed_experts()
    """
    from tilegym.transformers.quantizers.compressed_experts_loading import CompressedTensorsConfig

    return CompressedTensorsConfig()
