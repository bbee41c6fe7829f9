"""Checks, on this machine's hardware, that the kernels are right and that replies are deterministic."""
