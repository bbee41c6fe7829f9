"""Tokens as bytes, text and bitmasks. The frontend and the engine share this code, so that they agree."""
