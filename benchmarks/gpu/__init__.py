"""The Triton kernels against their peers, on random weights: `make bench-gpu`."""
