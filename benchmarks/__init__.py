"""Benchmarks. `python -m benchmarks` runs those in `cpu/`; the other commands are modules here."""
