"""A package per backend, and in it a file per family of kernels."""
