"""Tests of `frontend/`."""
