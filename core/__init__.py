"""What both sides of the engine's boundary must agree on. Nothing here imports torch or Ray."""
