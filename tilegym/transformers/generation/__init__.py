"""A `generate` whose decoding step is a few fused kernels per layer, replayed as a CUDA graph.

To read it, start at `step.py`, then `loop.py`. `entry.py` is where transformers' `generate` hands over.
"""
