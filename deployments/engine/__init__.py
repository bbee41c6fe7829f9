"""The deployment that holds an engine, and the thread that steps it."""
