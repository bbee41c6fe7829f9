"""Rebuilds a model's tokenizer from the keys under `tokenizer.ggml`.

transformers has such a converter, but its ids are not always the original's: it guesses at a `pre` that it
does not know, and loses Qwen's normalizer and Llama 3's whole words.
"""

from pathlib import Path
from typing import Annotated

from gguf import TokenType
from msgspec import Meta, Struct, field
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sameseed.core.checkpoint.fields import TokenId
from sameseed.core.checkpoint.files import checked
from sameseed.core.checkpoint.gguf.header import Header
from sameseed.core.checkpoint.gguf.splittings import SPLITTINGS, Splitting

# The converter keeps only one of generation_config.json's end tokens, so the others are known by name.
_END_TOKENS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_OWN_END_TOKENS = {  # by architecture: in gpt-oss, <|end|> only closes a message within the reply
    "phi3": ("<|end|>",),
    "gpt-oss": ("<|return|>", "<|call|>"),
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
}
_MARKERS = {*_END_TOKENS, "<|im_start|>", "<start_of_turn>"}  # which some exporters type as ordinary text
# Special in Gemma 4's own tokenizer, and typed as user-defined by the converter.
_GEMMA4_MARKERS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the space after them
_MODELS = ("gpt2", "llama", "gemma4")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)


class StoredTokenizer(Struct, kw_only=True):
    architecture: str
    model: str
    pre: str | None = None
    tokens: Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(min_length=1)]
    token_type: list[int]
    scores: list[float] = []
    merges: list[str] = []
    composes: bool = field(name="normalizer.nfc", default=False)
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
        if self.model not in _MODELS:
            raise ValueError(
                f"the model {self.model!r:.80} is not supported; these are: {', '.join(_MODELS)}"
            )
        if self.model == "gpt2" and self.pre is None:
            raise ValueError("it lacks pre, which says how to split text: convert it with a newer llama.cpp")
        if self.model == "gpt2" and self.pre not in SPLITTINGS:
            raise ValueError(
                f"pre is {self.pre!r:.80}, so how to split text is not known. "
                f"These are known: {', '.join(SPLITTINGS)}"
            )
        if self.model != "llama" and not self.merges:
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
            retyped = (text in _MARKERS or token in used) and self.token_type[token] == TokenType.NORMAL
            if retyped or (self.model == "gemma4" and text in _GEMMA4_MARKERS):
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
        known = {*_END_TOKENS, *_OWN_END_TOKENS.get(self.architecture, ())}
        return [token for token, text in enumerate(self.tokens) if token in stated or text in known]

    def swallows_space(self, added: str) -> bool:
        """No key says so. As in llama.cpp, it is known of Phi-3."""
        return (self.architecture, self.model) == ("phi3", "llama") and added not in _PHI3_KEEPS_SPACE


def read_tokenizer(header: Header, path: Path) -> StoredTokenizer:
    keys = header.under("tokenizer.ggml") | {"architecture": header.keys["general.architecture"]}
    return checked(keys, StoredTokenizer, f"{path}: tokenizer.ggml")


def build_tokenizer(stored: StoredTokenizer) -> Tokenizer:
    kinds = list(stored.token_type)
    while kinds and kinds[-1] == TokenType.UNUSED:  # the converter's filling for spare rows of the embedding
        kinds.pop()
    tokens = stored.tokens[: len(kinds)]
    if stored.model == "llama":
        # The converter spells Gemma's runs of ▁ with spaces.
        tokens = [text if text.strip(" ") else text.replace(" ", "▁") for text in tokens]
        tokenizer, adds_bos = _sentencepiece(stored, tokens, stored.add_space_prefix), True
    elif stored.model == "gemma4":
        tokenizer, adds_bos = _sentencepiece(stored, tokens, space_prefix=False), True
    else:
        splitting = SPLITTINGS[str(stored.pre)]
        tokenizer, adds_bos = _byte_level(stored, tokens, splitting), splitting.adds_bos
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind in _SPECIAL, rstrip=stored.swallows_space(text))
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


def _byte_level(stored: StoredTokenizer, tokens: list[str], splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(_ids(tokens), _listed_merges(stored), ignore_merges=splitting.whole_words)
    )
    if splitting.composes or stored.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(stored: StoredTokenizer, tokens: list[str], space_prefix: bool) -> Tokenizer:
    ids = _ids(tokens)
    unknown = None if stored.unknown_token_id is None else stored.tokens[stored.unknown_token_id]
    merges = _scored_merges(stored, ids) if stored.model == "llama" else _listed_merges(stored)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prepend = [normalizers.Prepend("▁")] if space_prefix else []
    strip = [decoders.Strip(" ", left=1)] if space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _listed_merges(stored: StoredTokenizer) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in stored.merges]


def _scored_merges(stored: StoredTokenizer, ids: dict[str, int]) -> list[tuple[str, str]]:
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
