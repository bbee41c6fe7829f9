"""A folder's tokenizer gives the ids that its model was trained on."""

import io
import json
import re

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_REGEX

from harness.checkpoints import GPT2, SMOL
from harness.tokenizers import CORPUS, sentencepiece_tokenizer
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.tokens.vocabulary import Vocabulary

TEXT = "The cat's 1212 hats:\n\n1. camelCase  12 café 第五项"
LLAMA3_REGEX = QWEN_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def byte_level(regex, normalizer=None, bos="<s>"):
    """Trained on whole lines, so that it has merges across any boundary that `regex` draws."""
    tokenizer, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[bos], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, "12", "12", "lC", "lC"] * 2, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(regex), "isolated"), to_bytes]
    )
    tokenizer.normalizer = normalizer
    return tokenizer


def write(folder, content, family, declared, **options):
    (folder / "tokenizer.json").write_text(content)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared} | options))
    (folder / "config.json").write_text(json.dumps({"model_type": family, "transformers_version": "4.50.0"}))
    return open_checkpoint(str(folder))


def ids(tokenizer, text=TEXT):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "declared", "make", "was_wrong"),
    [
        ("qwen2", "LlamaTokenizerFast", lambda: byte_level(LLAMA3_REGEX), True),
        ("qwen2", "Qwen2Tokenizer", lambda: byte_level(LLAMA3_REGEX), True),
        ("qwen2", "PreTrainedTokenizerFast", lambda: sentencepiece_tokenizer().backend_tokenizer, True),
        ("qwen3", None, lambda: byte_level(LLAMA3_REGEX), True),
        ("llama", "GPT2Tokenizer", lambda: byte_level(QWEN_REGEX), True),
        ("qwen2", "Qwen2Tokenizer", lambda: byte_level(QWEN_REGEX, normalizers.NFC()), False),
        ("llama", "LlamaTokenizer", lambda: sentencepiece_tokenizer().backend_tokenizer, False),
        ("mistral", "LlamaTokenizer", lambda: sentencepiece_tokenizer().backend_tokenizer, False),
    ],
)
def test_the_ids_are_those_of_the_file_whatever_the_class(tmp_path, family, declared, make, was_wrong):
    own = make()
    checkpoint = write(tmp_path, own.to_str(), family, declared)
    assert ids(checkpoint.load_tokenizer()) == ids(own).ids
    assert (ids(AutoTokenizer.from_pretrained(tmp_path)) != ids(own).ids) == was_wrong
    assert bool(checkpoint.corrections(512)) == was_wrong


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_kind_keeps_the_leading_spaces_of_transformers(tmp_path, options):
    own = sentencepiece_tokenizer().backend_tokenizer
    own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    own.pre_tokenizer = None
    checkpoint, text = write(tmp_path, own.to_str(), "llama", "LlamaTokenizer", **options), "The</s>cat"
    assert ids(checkpoint.load_tokenizer(), text) == ids(AutoTokenizer.from_pretrained(tmp_path), text)
    assert not checkpoint.corrections(512)


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_the_real_models_keep_the_ids_of_transformers(model):
    checkpoint = open_checkpoint(model)
    assert ids(checkpoint.load_tokenizer()) == ids(AutoTokenizer.from_pretrained(checkpoint.folder))
    assert (checkpoint.corrections(checkpoint.context_length()), list(checkpoint.warnings())) == ({}, [])


@pytest.mark.parametrize(("bos", "is_mistrals"), [("<s>", True), ("<|begin_of_text|>", False)])
def test_mistrals_regex_is_repaired_and_its_other_file_is_not_read(tmp_path, bos, is_mistrals):
    own = byte_level(LLAMA3_REGEX, bos=bos)
    content = json.loads(own.to_str())
    # transformers repairs only a vocabulary as large as Mistral's.
    content["model"]["vocab"] |= {f"unused{id_}": id_ for id_ in range(own.get_vocab_size(), 100_001)}
    checkpoint = write(tmp_path, json.dumps(content), "mistral", "LlamaTokenizerFast")
    (tmp_path / "tekken.json").write_text("{}")
    words = checkpoint.load_tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str("camelCase12")
    assert [word for word, _ in words] == (
        ["camel", "Case", "1", "2"] if is_mistrals else ["camelCase", "12"]
    )
    assert (ids(checkpoint.load_tokenizer()) != ids(own).ids) == is_mistrals
    assert bool(checkpoint.corrections(512)) == is_mistrals


def test_dropout_left_on_after_training_does_not_make_the_ids_random(tmp_path):
    own = byte_level(QWEN_REGEX)
    content = re.sub('"dropout":null', '"dropout":0.9', own.to_str())
    checkpoint = write(tmp_path, content, "llama", "PreTrainedTokenizerFast")
    assert ids(checkpoint.load_tokenizer()) == ids(own).ids
    assert checkpoint.corrections(512)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_folder_with_only_a_sentencepiece_model(tmp_path, family):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    checkpoint = write(tmp_path, "", family, "LlamaTokenizer")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXT)
    assert ids(checkpoint.load_tokenizer()) == expected
    assert Vocabulary.of(checkpoint).decode(expected) == " " + TEXT
