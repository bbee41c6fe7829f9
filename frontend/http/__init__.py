"""The HTTP application. It knows nothing of Ray: a `Backend` runs its requests."""

from sameseed.frontend.http.app import build_web_app

__all__ = ["build_web_app"]
