"""What the host decides about a reply: when it ends, and which tokens may come next."""

from sameseed.workers.rules.rules import Restriction, Rules
from sameseed.workers.rules.shared import SharedRules, build_tables

__all__ = ["Restriction", "Rules", "SharedRules", "build_tables"]
