"""Batch files: reading requests, keeping them in flight, and writing results so that a run can resume."""
