from tilegym.compat.mla import mla_decoding_interface, mla_decoding_split_kv, mla_interface

__all__ = ["mla_decoding_interface", "mla_decoding_split_kv", "mla_interface"]
