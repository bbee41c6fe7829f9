"""Tests of batch jobs on tables."""
