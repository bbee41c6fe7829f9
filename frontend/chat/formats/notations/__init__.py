"""The ways of writing a call's arguments."""

from sameseed.frontend.chat.formats.notations.base import JsonObject, Notation
from sameseed.frontend.chat.formats.notations.literals import GemmaObject, PythonKeywords
from sameseed.frontend.chat.formats.notations.tagged import Tagged

__all__ = ["GemmaObject", "JsonObject", "Notation", "PythonKeywords", "Tagged"]
