"""Autograd for the kernel backends, a file per family: the steps that a backend implements, then what calls them.

A step's body only allocates its results, for torch.compile. `wanted` picks the gradients; the rest are None.
"""

from tilegym._modules import import_all_in

import_all_in(__name__)
