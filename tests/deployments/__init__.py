"""Tests of `deployments/`. Admission, failover, interrupt and shared_cluster start real Ray clusters."""
