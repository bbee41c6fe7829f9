"""Changing a running server: what can change, and which folders may be read for it."""
