"""Tests of `deployments/`, most of them on real Ray."""
