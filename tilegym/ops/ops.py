"""NVIDIA's second path to everything in `tilegym.ops`. Here `import *` also brings its spellings."""

from tilegym import ops as _ops

__all__ = [name for name in dir(_ops) if not name.startswith("_") and hasattr(getattr(_ops, name), "_tilegym_op_name")]

globals().update({name: getattr(_ops, name) for name in __all__})
