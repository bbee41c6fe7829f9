import functools

import pytest

from sameseed.protocol.checkpoint import open_checkpoint
from sameseed.protocol.vocabulary import Vocabulary
from tests.text.replies import HUB_NAMES
from tests.tokenizers import byte_level_tokenizer, reasoning_tokenizer, sentencepiece_tokenizer, vocabulary_of

BUILDERS = {
    "bytes": byte_level_tokenizer,
    "sentencepiece": sentencepiece_tokenizer,
    "added": reasoning_tokenizer,
    "special": functools.partial(reasoning_tokenizer, markers="special"),
    "spelled": functools.partial(reasoning_tokenizer, markers="spelled"),
}


@pytest.fixture(scope="session")
def tokenizer_named():
    @functools.cache
    def load(name):
        return open_checkpoint(HUB_NAMES[name]).load_tokenizer() if name in HUB_NAMES else BUILDERS[name]()

    return load


@pytest.fixture(scope="session")
def vocabulary_named(tokenizer_named, tmp_path_factory):
    @functools.cache
    def load(name):
        if name in HUB_NAMES:
            return Vocabulary.of(open_checkpoint(HUB_NAMES[name]))
        return vocabulary_of(tokenizer_named(name), tmp_path_factory.mktemp(name))

    return load


@pytest.fixture(scope="session")
def gpt2(vocabulary_named):
    return vocabulary_named("gpt2")


@pytest.fixture(scope="session")
def small(vocabulary_named):
    return vocabulary_named("bytes")


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "key"
    path.write_text("42\n")
    return str(path)
