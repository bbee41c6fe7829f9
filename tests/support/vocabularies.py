"""The tokenizers and vocabularies that tests ask for by name."""

import functools

from harness.tokenizers import (
    byte_level_tokenizer,
    reasoning_tokenizer,
    sentencepiece_tokenizer,
    vocabulary_of,
)
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.tokens.vocabulary import Vocabulary
from tests.support.replies import HUB_NAMES

BUILDERS = {
    "bytes": byte_level_tokenizer,
    "sentencepiece": sentencepiece_tokenizer,
    "added": reasoning_tokenizer,
    "special": functools.partial(reasoning_tokenizer, markers="special"),
    "spelled": functools.partial(reasoning_tokenizer, markers="spelled"),
}


def load_tokenizer(name):
    return open_checkpoint(HUB_NAMES[name]).load_tokenizer() if name in HUB_NAMES else BUILDERS[name]()


def load_vocabulary(name, tokenizer_named, folder):
    if name in HUB_NAMES:
        return Vocabulary.of(open_checkpoint(HUB_NAMES[name]))
    return vocabulary_of(tokenizer_named(name), folder)
