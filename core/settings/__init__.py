"""The server's settings: their declarations, and how they are read and validated."""

from sameseed.core.settings.scopes import Scope
from sameseed.core.settings.settings import DEFAULT_MODEL, Settings

__all__ = ["DEFAULT_MODEL", "Scope", "Settings"]
