from tilegym.compat.layer_norm import layer_norm_legacy, persistent_layer_norm

__all__ = ["layer_norm_legacy", "persistent_layer_norm"]
