"""`make gpu-report`: checks and measures the GPU path on random weights, with no network and no Ray."""
