"""Readers that bring each format of quantized file into the one form of `kernels.quantized`."""
