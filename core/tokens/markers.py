"""Reasoning markers: the strings, such as `<think>` and `</think>`, around a model's reasoning."""

from collections.abc import Sequence

from sameseed.core.errors import SetupError
from sameseed.core.messages import Reasoning
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary

KNOWN_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
)


class Markers:
    def __init__(self, start: str, end: str, vocabulary: Vocabulary) -> None:
        self.start, self.end = start, end
        self._vocabulary = vocabulary
        self._start_ids = self._spell(start, "reasoning_start")
        self._end_ids = self._spell(end, "reasoning_end")

    def reasoning(self, prompt: Sequence[int], max_tokens: int | None) -> Reasoning:
        opened = self._is_open(prompt)
        return Reasoning(start=self._start_ids, end=self._end_ids, opened=opened, max_tokens=max_tokens)

    def _is_open(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends inside reasoning. Only the last turn counts: special tokens end turns."""
        boundaries = self._vocabulary.special.difference(self._start_ids, self._end_ids)
        first = len(prompt)
        while first > 0 and prompt[first - 1] not in boundaries:
            first -= 1
        turn = self._vocabulary.decode(prompt[first:], skip_special_tokens=False)
        _, found, after = turn.rpartition(self.start)
        return bool(found) and self.end not in after

    def _spell(self, marker: str, setting: str) -> tuple[int, ...]:
        tokens = self._vocabulary.spell(marker.encode(errors="replace"))
        if not marker.strip() or self._vocabulary.decode(tokens, skip_special_tokens=False) != marker:
            raise SetupError(f"{setting} must be visible text that the tokenizer can write, not {marker!r}")
        if self._vocabulary.end_tokens.intersection(tokens):
            raise SetupError(f"{setting} {marker!r} holds a token that ends the reply")
        return tuple(tokens)


def find_markers(template: str | None, vocabulary: Vocabulary, settings: Settings) -> Markers | None:
    """The markers in the settings, or else those that the chat template mentions."""
    start, end = settings.reasoning_start, settings.reasoning_end
    if start is not None and end is not None:
        if start in end:
            raise SetupError("reasoning_end must not contain reasoning_start")
        return Markers(start, end, vocabulary)
    if start is not None or end is not None:
        raise SetupError("reasoning_start and reasoning_end must be set together")
    for start, end in KNOWN_MARKERS:
        # One marker is enough: some templates only open reasoning, or only strip it from past turns.
        if template and (start in template or end in template):
            return Markers(start, end, vocabulary)
    return None
