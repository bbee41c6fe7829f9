"""The server's settings: what they are, how they are spelled, and where they are read from."""

from sameseed.core.settings.scopes import Scope
from sameseed.core.settings.settings import DEFAULT_MODEL, Settings

__all__ = ["DEFAULT_MODEL", "Scope", "Settings"]
