"""Bytes in, engine requests out; outputs in, bytes out. Nothing here imports torch or Ray."""
