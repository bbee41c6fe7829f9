"""The engine: token ids in, token ids out. Nothing here imports Ray."""
