"""Tests of batch files, which need no cluster."""
