"""Finds out what a chat template drops, by giving it a history in which every text is a numbered mark.

The real texts would not do, since templates trim, escape and reformat them.
"""

import re
from functools import partial
from typing import Any

from sameseed.frontend.chat.history import REASONING_KEYS, History, with_arguments

_MARK = re.compile(r"4711-\d+-")  # which no change of case or escaping alters


class Skeleton:
    """Reasoning has no mark, since templates drop that of earlier turns on purpose."""

    def __init__(self, history: History) -> None:
        self._places: dict[str, int] = {}  # the index of each mark's message
        self.history: History = []
        for index, message in enumerate(history):
            bare = message | {key: "." for key in REASONING_KEYS if message.get(key)}
            if message["content"].strip():
                bare["content"] = self._mark(index)
            self.history += with_arguments([bare], partial(self._arguments, index))

    def first_lost(self, rendered: str) -> int | None:
        """The index of the first message of which something is missing."""
        shown = set(_MARK.findall(rendered))
        return next((index for mark, index in self._places.items() if mark not in shown), None)

    def _arguments(self, index: int, real: Any) -> Any:
        return {"value": self._mark(index)} if isinstance(real, dict) else self._mark(index)

    def _mark(self, index: int) -> str:
        mark = f"4711-{len(self._places)}-"
        self._places[mark] = index
        return mark
