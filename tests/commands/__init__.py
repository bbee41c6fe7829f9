"""Tests of the commands and their settings."""
