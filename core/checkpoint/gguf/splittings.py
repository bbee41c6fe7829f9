"""How each byte-level tokenizer splits text, by the name that a GGUF file has for it."""

from dataclasses import dataclass

_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _SUFFIX + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_word(number: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_SUFFIX})|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    """What a byte-level tokenizer does before it merges. The file has only a name for it, its `pre`."""

    patterns: tuple[str, ...]  # applied one after another
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word in the vocabulary is one token, whether or not the merges reach it
    adds_bos: bool = False  # unless the file says


_LLAMA3 = Splitting((_by_word(_DIGITS),), whole_words=True, adds_bos=True)
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2"), Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting((_DIGIT, _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": Splitting(_LLAMA3.patterns, whole_words=True),
    "dbrx": Splitting(_LLAMA3.patterns),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_by_word(_DIGIT),), composes=True)),
    "qwen35": Splitting((_by_word(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting((_by_case(_DIGITS, f"(?i:{_SUFFIX})?"),), whole_words=True),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
