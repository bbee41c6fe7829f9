"""The ways of writing a call's arguments."""

from sameseed.frontend.chat.formats.notations.base import Json, Notation
from sameseed.frontend.chat.formats.notations.literals import Gemma, Python
from sameseed.frontend.chat.formats.notations.tagged import Tagged

__all__ = ["Gemma", "Json", "Notation", "Python", "Tagged"]
