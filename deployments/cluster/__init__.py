"""Starting or joining a Ray cluster, and deploying to it."""

from sameseed.deployments.cluster.cluster import SERVE_TUNING, connected, private_environment

__all__ = ["SERVE_TUNING", "connected", "private_environment"]
