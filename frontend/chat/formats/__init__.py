"""The ways in which model families write tool calls. `catalog` describes each of them."""

from sameseed.frontend.chat.formats.base import Call, ToolFormat
from sameseed.frontend.chat.formats.catalog import FORMATS, HERMES

__all__ = ["FORMATS", "HERMES", "Call", "ToolFormat"]
