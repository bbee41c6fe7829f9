"""Quantized matrices: `layout` stores one, and `unpack` makes weights of it for `matmul` and `embed`."""
