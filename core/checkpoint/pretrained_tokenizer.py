"""Loads the tokenizer that a model was trained with, which is not always the one that transformers picks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from sameseed.core.checkpoint import files
from sameseed.core.checkpoint.fields import TokenizerStep
from sameseed.core.checkpoint.staging import load_staged
from sameseed.core.errors import SetupError

_BESIDE = (files.TOKENIZER_CONFIG, files.SPECIAL_TOKENS, files.ADDED_TOKENS, files.CONFIG, *files.TEMPLATES)
# Text on which the known ways to normalize and split differ.
_PROBE = (
    "It's DON'T camelCase NaOH a_b (x) 1234567 3.14 e\u0301 \ufb01 第五项かな привет हिन्दी 😀"
    "   x\t\ty:\n\n1. a.\n/b \r\n  2 <p>...\n"
)


@dataclass(frozen=True)
class PretrainedTokenizer:
    tokenizer: Any  # of transformers
    corrected: bool  # its ids differ from those of a plain `AutoTokenizer.from_pretrained`


def load_pretrained(folder: Path, family: str) -> PretrainedTokenizer:
    if (folder / files.TOKENIZER).is_file():
        own = load_staged(folder, (files.TOKENIZER,), _read, f"{files.TOKENIZER}: model")
        everything, suspect = (*_BESIDE, files.TOKENIZER), f"{files.TOKENIZER} or {files.TOKENIZER_CONFIG}"
        return load_staged(folder, everything, partial(_choose, own, family), suspect)
    if not files.has_tokenizer(folder):
        raise SetupError(f"{folder} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")
    older = files.matching(folder, files.OLDER_TOKENIZER)
    return load_staged(folder, _BESIDE, partial(_convert, older), " or ".join(path.name for path in older))


def _read(staged: Path) -> Tokenizer:
    own = Tokenizer.from_file(str(staged / files.TOKENIZER))
    _stop_dropout(own)
    own.encode(_PROBE)  # some damage shows only in use
    return own


def _convert(older_files: list[Path], staged: Path) -> PretrainedTokenizer:
    for path in older_files:
        (staged / path.name).symlink_to(path)
    tokenizer = _auto_tokenizer(staged)
    tokenizer.backend_tokenizer.encode(_PROBE)
    return PretrainedTokenizer(tokenizer, corrected=False)


def _choose(own: Tokenizer, family: str, staged: Path) -> PretrainedTokenizer:
    """`own` is tokenizer.json as it is written, without what the other files declare."""
    from transformers import TokenizersBackend  # slow to import

    # Many of Mistral's were converted with Llama 3's regex. transformers knows which, and the right one.
    may_need_fix = family.startswith(("mistral", "ministral")) and _is_tekken(own)
    tokenizer = _auto_tokenizer(staged, **{"fix_mistral_regex": True} if may_need_fix else {})
    was_random = _stop_dropout(tokenizer.backend_tokenizer)
    differs = _behaviour(tokenizer.backend_tokenizer) != _behaviour(own) and not _is_smol(own, tokenizer)
    if differs and not may_need_fix:
        # A family's class takes the file's vocabulary, but normalizes and splits text in its own way.
        tokenizer = TokenizersBackend.from_pretrained(staged)
        _stop_dropout(tokenizer.backend_tokenizer)
    return PretrainedTokenizer(tokenizer, corrected=differs or was_random)


def _stop_dropout(tokenizer: Tokenizer) -> bool:
    """Returns whether it was on. It is a training aid, which gives one text other ids each time."""
    if was_on := bool(getattr(tokenizer.model, "dropout", None)):
        tokenizer.model.dropout = None
    return was_on


def _auto_tokenizer(staged: Path, **options: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(staged, trust_remote_code=False, mistral_format=False, **options)


def _behaviour(tokenizer: Tokenizer) -> object:
    text = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
    split = tokenizer.pre_tokenizer
    words = [word for word, _ in split.pre_tokenize_str(text)] if split else [text]
    words = [words[0].lstrip("▁Ġ"), *words[1:]] if words else []  # add_prefix_space may overrule the file
    ids = [token.id for word in words for token in tokenizer.model.tokenize(word)]
    return words, ids, getattr(tokenizer.model, "ignore_merges", False)


def _steps(tokenizer: Tokenizer) -> list[str]:
    split = tokenizer.pre_tokenizer
    return msgspec.json.decode(split.__getstate__(), type=TokenizerStep).kinds() if split else []


def _is_tekken(own: Tokenizer) -> bool:
    """Mistral's byte-level tokenizer. A model of that family may also borrow another's, which has no <s>."""
    added = {token.content for token in own.get_added_tokens_decoder().values()}
    return "ByteLevel" in _steps(own) and "<s>" in added


def _is_smol(own: Tokenizer, tokenizer: Any) -> bool:
    """SmolLM2 asks for GPT-2's class, which drops the file's Digits step. That changes only how whitespace
    before a digit is split, so the class stays: the model's replies remain those of transformers.
    """
    return type(tokenizer).__name__ == "GPT2Tokenizer" and _steps(own) == ["Digits", "ByteLevel"]
