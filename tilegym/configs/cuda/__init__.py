"""Configs for the CUDA C++ kernels that have more than one."""
