"""Benchmarks: running them, the files that they write, and holding those against thresholds."""
