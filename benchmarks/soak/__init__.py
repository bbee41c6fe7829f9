"""A server under mixed traffic, through every fault that it should survive."""
