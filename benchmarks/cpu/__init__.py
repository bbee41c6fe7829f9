"""The parts of `python -m benchmarks`: the server, the engine and the kernels on a CPU."""
