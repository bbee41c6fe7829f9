"""A reply's ids as text: characters, stop strings and reasoning."""

from sameseed.protocol.text.markers import Markers, find_markers
from sameseed.protocol.text.renderer import Delta, Renderer

__all__ = ["Delta", "Markers", "Renderer", "find_markers"]
