"""Tiny models, real servers and their clients, shared by the tests and the benchmarks."""
