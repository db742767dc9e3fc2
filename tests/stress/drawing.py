"""Drawing a call's sizes, options and tensors, so that Hypothesis can shrink a failure."""

import torch
from hypothesis import strategies as st

from tests.helpers import DEVICE

LAYOUTS = ("dense", "dense", "off by one", "padded rows", "transposed", "every second", "last axis first")
_TILE_EDGES = [size + step for size in (8, 16, 32, 64, 128, 256, 512, 1024, 4096) for step in (0, -1, 1)]


class Drawing:
    """`cuda` declines most calls, so for it only the kind that it serves is drawn."""

    def __init__(self, data, backend):
        self._draw, self.is_for_cuda = data.draw, backend == "cuda"
        self.dtype = self.choice(torch.bfloat16, torch.float16, torch.float32)
        torch.manual_seed(self.number(0, 2**16))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def flag(self):
        return self._draw(st.booleans())

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def size(self, most):
        """Often at a tile's edge."""
        edges = [edge for edge in _TILE_EDGES if edge <= most]
        return self.choice(*edges) if edges and self.flag() else self.number(1, most)

    def some(self, **makers):
        """Each option is given one time in three. A maker is a function, or the value itself."""
        chosen = {name: maker for name, maker in makers.items() if self.number(0, 2) == 2}
        return {name: maker() if callable(maker) else maker for name, maker in chosen.items()}

    def normal(self, *shape, std=1.0, dtype=None):
        return self.laid_out(torch.randn(shape) * std, dtype)

    def normal_or_none(self, *shape):
        return self.normal(*shape) if self.flag() else None

    def weight(self, *shape):
        return self.normal(*shape, std=shape[-1] ** -0.5)

    def uniform(self, low, high, *shape):
        return self.laid_out(low + (high - low) * torch.rand(shape), torch.float32)

    def integers(self, low, high, *shape):
        return self.indices(torch.randint(low, high + 1, shape))

    def indices(self, values):
        return self.laid_out(values, self.choice(torch.int64, torch.int32))

    def offsets(self, groups, rows):
        inner = torch.randint(rows + 1, (groups - 1,)).sort().values
        return self.indices(torch.cat((torch.tensor([0]), inner, torch.tensor([rows]))))

    def laid_out(self, values, dtype=None):
        """A view with these values. The gaps between them hold NaN, or a large index."""
        layout = "dense" if self.is_for_cuda or values.ndim == 0 else self.choice(*LAYOUTS)
        axes, dtype = list(range(values.ndim)), dtype or self.dtype
        order = {"transposed": axes[:-2] + axes[-2:][::-1], "last axis first": axes[-1:] + axes[:-1]}.get(layout, axes)
        strides, span = [0] * values.ndim, 2 if layout == "every second" else 1
        for axis in reversed(order):
            strides[axis] = span
            span *= values.shape[axis] + (16 if layout == "padded rows" and axis == order[-1] else 0)
        start = int(layout == "off by one")
        space = torch.full((start + span,), torch.nan if dtype.is_floating_point else 2**30).to(dtype)
        space.as_strided(values.shape, strides, start).copy_(values)
        return space.to(DEVICE).as_strided(values.shape, strides, start).detach()
