"""What the CPU kernels are built with: vectors, pointers, compilation and threads."""
