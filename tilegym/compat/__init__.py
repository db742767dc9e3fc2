"""The names of NVIDIA's TileGym, each a few lines over `tilegym.ops` or `tilegym.nn`. `tilegym.ops` forwards them."""

__all__: list[str] = []

from tilegym.compat import _new_rows
from tilegym.compat._new_rows import *  # noqa

__all__ += _new_rows.__all__
from tilegym.compat import _new_gemm  # noqa
from tilegym.compat._new_gemm import *  # noqa

__all__ += _new_gemm.__all__
from tilegym.compat import _new_moe  # noqa
from tilegym.compat._new_moe import *  # noqa

__all__ += _new_moe.__all__
from tilegym.compat import _new_paged  # noqa
from tilegym.compat._new_paged import *  # noqa

__all__ += _new_paged.__all__
from tilegym.compat import _new_mla  # noqa
from tilegym.compat._new_mla import *  # noqa

__all__ += _new_mla.__all__
from tilegym.compat import _new_recurrences  # noqa
from tilegym.compat._new_recurrences import *  # noqa

__all__ += _new_recurrences.__all__
from tilegym.compat import _new_compat  # noqa
from tilegym.compat._new_compat import *  # noqa

__all__ += _new_compat.__all__
