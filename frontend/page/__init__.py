"""The chat page at `/`. It is the files of `static/`, which call the API as any client does."""

from sameseed.frontend.page.middleware import Page

__all__ = ["Page"]
