"""Rebuilds a model's tokenizer from the keys under `tokenizer.ggml`.

transformers has such a converter, but its ids are not always the original's: it guesses at a `pre` that it
does not know, and loses Qwen's normalizer and Llama 3's whole words.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gguf import TokenType
from msgspec import Meta, Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sameseed.core.checkpoint.fields import TokenId
from sameseed.core.checkpoint.files import checked
from sameseed.core.checkpoint.gguf.header import Header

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
class _Splitting:
    """What a byte-level tokenizer does before it merges. The file has only a name for it, its `pre`."""

    patterns: tuple[str, ...]  # applied one after another
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word in the vocabulary is one token, whether or not the merges reach it
    adds_bos: bool = False  # unless the file says


_LLAMA3 = _Splitting((_by_word(_DIGITS),), whole_words=True, adds_bos=True)
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((_DIGIT, _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": _Splitting(_LLAMA3.patterns, whole_words=True),
    "dbrx": _Splitting(_LLAMA3.patterns),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_by_word(_DIGIT),), composes=True)),
    "qwen35": _Splitting((_by_word(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_by_case(_DIGIT),), whole_words=True, adds_bos=True)),
    "gpt-4o": _Splitting((_by_case(_DIGITS, f"(?i:{_SUFFIX})?"),), whole_words=True),
    "deepseek-coder": _Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
# The converter keeps only one of generation_config.json's end tokens, so the others are known by name.
_END_TOKENS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_MARKERS = {*_END_TOKENS, "<|im_start|>", "<start_of_turn>"}  # which some exporters type as ordinary text
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)


class StoredTokenizer(Struct, kw_only=True):
    model: str
    pre: str | None = None
    tokens: Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(min_length=1)]
    token_type: list[int]
    scores: list[float] = []
    merges: list[str] = []
    add_space_prefix: bool = True
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    bos_token_id: TokenId | None = None
    eos_token_id: TokenId | None = None
    eot_token_id: TokenId | None = None
    eom_token_id: TokenId | None = None
    unknown_token_id: TokenId | None = None
    padding_token_id: TokenId | None = None

    def __post_init__(self) -> None:
        if self.model not in ("gpt2", "llama"):
            raise ValueError(f"the model {self.model!r:.80} is not supported; these are: gpt2, llama")
        if self.model == "gpt2" and self.pre is None:
            raise ValueError("it lacks pre, which says how to split text: convert it with a newer llama.cpp")
        if self.model == "gpt2" and self.pre not in SPLITTINGS:
            raise ValueError(
                f"pre is {self.pre!r:.80}, so how to split text is not known. "
                f"These are known: {', '.join(SPLITTINGS)}"
            )
        if self.model == "gpt2" and not self.merges:
            raise ValueError("it has no merges")
        for name in ("token_type", "scores") if self.model == "llama" else ("token_type",):
            if len(getattr(self, name)) != len(self.tokens):
                raise ValueError(
                    f"{name} has {len(getattr(self, name))} items, for {len(self.tokens)} tokens"
                )
        for name in self.__struct_fields__:
            if name.endswith("_id") and (getattr(self, name) or 0) >= len(self.tokens):
                raise ValueError(f"{name} is {getattr(self, name)}, and there are {len(self.tokens)} tokens")
        self._retype_markers()

    def _retype_markers(self) -> None:
        used = (self.eos_token_id, self.bos_token_id if self.add_bos_token else None)
        for token, text in enumerate(self.tokens):
            if (text in _MARKERS or token in used) and self.token_type[token] == TokenType.NORMAL:
                self.token_type[token] = TokenType.CONTROL

    def named_tokens(self) -> dict[str, str]:
        """By their names in tokenizer_config.json.

        An id may point at ordinary text, such as `!`. Naming that would drop it from replies.
        """
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
        }
        return {
            name: self.tokens[token]
            for name, token in ids.items()
            if token is not None and self.token_type[token] != TokenType.NORMAL
        }

    def end_tokens(self) -> list[int]:
        stated = {self.eos_token_id, self.eot_token_id, self.eom_token_id}
        return [token for token, text in enumerate(self.tokens) if token in stated or text in _END_TOKENS]


def read_tokenizer(header: Header, path: Path) -> StoredTokenizer:
    return checked(header.under("tokenizer.ggml"), StoredTokenizer, f"{path}: tokenizer.ggml")


def build_tokenizer(stored: StoredTokenizer) -> Tokenizer:
    kinds = list(stored.token_type)
    while kinds and kinds[-1] == TokenType.UNUSED:  # the converter's filling for spare rows of the embedding
        kinds.pop()
    tokens = stored.tokens[: len(kinds)]
    if stored.model == "llama":
        # The converter spells Gemma's runs of ▁ with spaces.
        tokens = [text if text.strip(" ") else text.replace(" ", "▁") for text in tokens]
        tokenizer, adds_bos = _sentencepiece(stored, tokens), True
    else:
        splitting = SPLITTINGS[str(stored.pre)]
        tokenizer, adds_bos = _byte_level(stored, tokens, splitting), splitting.adds_bos
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind in _SPECIAL)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED
        ]
    )
    adds_bos = adds_bos if stored.add_bos_token is None else stored.add_bos_token
    before = {"bos": stored.bos_token_id} if adds_bos and stored.bos_token_id is not None else {}
    after = {"eos": stored.eos_token_id} if stored.add_eos_token and stored.eos_token_id is not None else {}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=list((before | after).items())
    )
    return tokenizer


def _byte_level(stored: StoredTokenizer, tokens: list[str], splitting: _Splitting) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in stored.merges]
    tokenizer = Tokenizer(models.BPE(_ids(tokens), merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(stored: StoredTokenizer, tokens: list[str]) -> Tokenizer:
    ids = _ids(tokens)
    unknown = None if stored.unknown_token_id is None else stored.tokens[stored.unknown_token_id]
    merges = _merges(stored, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prepend = [normalizers.Prepend("▁")] if stored.add_space_prefix else []
    strip = [decoders.Strip(" ", left=1)] if stored.add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _merges(stored: StoredTokenizer, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    ranked = []
    for text, token in ids.items():
        kind = stored.token_type[token]
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED):
            # A user-defined token had the best score, which the converter overwrites.
            score = stored.scores[token] if kind == TokenType.NORMAL else 0.0
            cuts = (cut for cut in range(1, len(text)) if text[:cut] in ids and text[cut:] in ids)
            ranked += [(-score, -cut, cut - len(text), token, text[:cut], text[cut:]) for cut in cuts]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {text: token for token, text in enumerate(tokens)}
