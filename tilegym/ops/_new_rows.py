from tilegym.ops._activation import geglu, gelu, relu
from tilegym.ops._dropout import dropout
from tilegym.ops._layer_norm import layer_norm
from tilegym.ops._norm import gated_rms_norm

__all__ = ["dropout", "gated_rms_norm", "geglu", "gelu", "layer_norm", "relu"]
