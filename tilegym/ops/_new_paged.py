from tilegym.ops._paged import paged_attention, write_kv_pages

__all__ = ["paged_attention", "write_kv_pages"]
