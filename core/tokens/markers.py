"""Reasoning markers: the strings, such as `<think>` and `</think>`, around a model's reasoning."""

from collections.abc import Sequence

from sameseed.core.errors import SetupError
from sameseed.core.messages import Reasoning
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary

# Each is a start, an end, and perhaps the header that opens an answer.
KNOWN_MARKERS: tuple[tuple[str, ...], ...] = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
)


class Markers:
    def __init__(self, start: str, end: str, vocabulary: Vocabulary, header: str = "") -> None:
        self.start, self.end = start, end
        self._vocabulary = vocabulary
        self._start_ids = self._spell(start, "reasoning_start")
        self._end_ids = self._spell(end, "reasoning_end")
        self._header_ids = self._spell(header, "reasoning_end") if header else ()

    def reasoning(self, prompt: Sequence[int], max_tokens: int | None, may_call: bool = False) -> Reasoning:
        """Unless a call may follow, the header is due after the end marker, so a budget forces both."""
        return Reasoning(
            start=self._start_ids,
            end=self._end_ids if may_call else self._end_ids + self._header_ids,
            header=self._header_ids,
            opened=self._is_open(prompt),
            max_tokens=max_tokens,
        )

    def is_open_in(self, text: str) -> bool:
        _, found, after = text.rpartition(self.start)
        return bool(found) and self.end not in after

    def _is_open(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends inside reasoning. Only the last turn counts: special tokens end turns."""
        boundaries = self._vocabulary.special.difference(self._start_ids, self._end_ids)
        first = len(prompt)
        while first > 0 and prompt[first - 1] not in boundaries:
            first -= 1
        return self.is_open_in(self._vocabulary.decode(prompt[first:], skip_special_tokens=False))

    def _spell(self, marker: str, setting: str) -> tuple[int, ...]:
        parts = self._vocabulary.split_at_special(marker)
        tokens = [token for part in parts for token in self._vocabulary.spell(part.encode(errors="replace"))]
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
    for start, end, *header in KNOWN_MARKERS:
        # One marker is enough: some templates only open reasoning, or only strip it from past turns.
        if template and (start in template or end in template):
            return Markers(start, end, vocabulary, *header)
    return None
