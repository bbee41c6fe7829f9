"""What the host decides about a reply: when it ends, and which tokens may come next."""

from sameseed.workers.rules.rules import Restriction, Rules

__all__ = ["Restriction", "Rules"]
