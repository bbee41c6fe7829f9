"""Tokens as bytes, as text and as sets, which the frontend and the engine must read alike."""
