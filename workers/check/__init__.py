"""Trying the kernels and the promise of one answer on the hardware at hand."""
