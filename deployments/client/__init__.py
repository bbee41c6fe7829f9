"""Calling the engine replicas, and resuming on another when one is lost."""
