import json
import shutil

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models

from harness.tokenizers import vocabulary_of
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.tokens.vocabulary import Vocabulary
from tests.support.replies import HUB_NAMES

TEXT = " the cat\n\n\tsaid: café\u00ad\u00a0第五项修炼 😀 привет <think>"


@pytest.mark.parametrize("name", ["gpt2", "smol", "added", "special"])
def test_every_piece_decodes_as_the_tokenizer_does(name, tokenizer_named, vocabulary_named):
    backend, vocabulary = tokenizer_named(name).backend_tokenizer, vocabulary_named(name)
    assert vocabulary.size == backend.get_vocab_size()
    for skip in (True, False):
        theirs = backend.decode_batch([[token] for token in range(vocabulary.size)], skip_special_tokens=skip)
        assert [vocabulary.decode([token], skip) for token in range(vocabulary.size)] == theirs


@pytest.mark.parametrize("name", ["gpt2", "smol", "added", "sentencepiece"])
def test_text_survives_encoding_and_spelling(name, tokenizer_named, vocabulary_named):
    vocabulary = vocabulary_named(name)
    assert vocabulary.decode(tokenizer_named(name).encode(TEXT)) == TEXT
    assert vocabulary.decode(vocabulary.spell(TEXT.encode())) == TEXT


def test_known_pieces_and_end_tokens(vocabulary_named):
    smol, sentencepiece = vocabulary_named("smol"), vocabulary_named("sentencepiece")
    assert list(smol.pieces[40303]) == [32, 240, 159, 152]
    assert (smol.end_tokens, vocabulary_named("gpt2").end_tokens) == ({2}, {50256})
    assert (sentencepiece.pieces[3 + 0xE6], sentencepiece.special) == (b"\xe6", {0, 1, 2})


def test_end_tokens_are_the_union_of_all_three_sources(tokenizer_named, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 7, 99999]}')
    assert vocabulary_of(tokenizer_named("bytes"), tmp_path, eos_token_id=1).end_tokens == {0, 1, 2, 7}


@pytest.mark.parametrize("padding", [47, -5])
def test_the_size_is_the_smaller_of_tokenizer_and_model(tokenizer_named, tmp_path, padding):
    tokenizer = tokenizer_named("bytes")
    vocabulary = vocabulary_of(tokenizer, tmp_path, vocab_size=len(tokenizer) + padding)
    assert vocabulary.size == len(tokenizer) + min(padding, 0)


def test_a_model_with_only_the_older_tokenizer_files(gpt2, tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(HUB_NAMES["gpt2"], name), tmp_path)
    assert Vocabulary.of(open_checkpoint(str(tmp_path))).digest == gpt2.digest


def test_the_digest_covers_the_pieces_and_their_roles():
    pieces, one = [b"a", b"b"], frozenset({1})
    variants = [(pieces,), (pieces[::-1],), (pieces, one), (pieces, one, one)]
    assert len({Vocabulary(*variant).digest for variant in variants}) == len(variants)


def load(folder, model, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoder
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"vocab_size": 10}))
    return Vocabulary.of(open_checkpoint(str(folder)))


def test_a_unigram_tokenizer(tmp_path):
    model = models.Unigram([("▁a", -1.0), ("<0x0A>", -2.0)], None, True)
    assert load(tmp_path, model, decoders.Metaspace()).pieces == (b" a", b"\n")


def test_a_tokenizer_whose_tokens_have_no_bytes_of_their_own_is_refused(tmp_path):
    with pytest.raises(SetupError, match="neither byte-level BPE nor SentencePiece"):
        load(tmp_path, models.WordPiece({"a": 0, "##b": 1}), decoders.WordPiece())


def test_a_missing_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 3}')
    with pytest.raises(SetupError, match=r"has no tokenizer\.json"):
        Vocabulary.of(open_checkpoint(str(tmp_path)))
