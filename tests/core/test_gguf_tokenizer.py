"""A GGUF file's tokenizer gives the ids of the one that it was converted from."""

import io
import random
import shutil

import numpy as np
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import GemmaTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from harness.checkpoints import GPT2, SMOL
from harness.gguf_files import tokenizer_keys, write_gguf
from harness.tokenizers import (
    CORPUS,
    byte_level_tokenizer,
    reasoning_tokenizer,
    sentencepiece_tokenizer,
    vocabulary_of,
)
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.checkpoint.gguf.header import Header
from sameseed.core.checkpoint.gguf.splittings import SPLITTINGS
from sameseed.core.checkpoint.gguf.tokenizer import build_tokenizer, read_tokenizer
from sameseed.core.tokens.vocabulary import Vocabulary

WORDS = [
    *" ".join(CORPUS).split(),
    *" \t\n/.'",
    "  ",
    "\r\n",
    "'S",
    "'ll",
    "NaOH",
    "12345",
    "e\u0301",
    "हिन्दी",
    "²",
]
TEXTS = ["", *("".join(random.Random(seed).choices(WORDS + [" "] * 20, k=40)) for seed in range(100))]


@pytest.fixture
def with_keys(tiny_model, tmp_path):
    """A checkpoint with these tokenizer keys, and an embedding table with a row for each token."""

    def make(keys):
        table = np.zeros((len(keys["tokenizer.ggml.tokens"]), 1), np.float32), None
        source = shutil.copytree(tiny_model, tmp_path / "source")
        path = write_gguf(source, tmp_path / "model.gguf", keys=keys, tensors={"token_embd.weight": table})
        return open_checkpoint(str(path))

    return make


@pytest.mark.parametrize(("model", "pre"), [(GPT2, "gpt-2"), (SMOL, "smollm")])
def test_real_byte_level_tokenizers(with_keys, model, pre):
    folder = open_checkpoint(model)
    original = Tokenizer.from_file(str(folder.folder / "tokenizer.json"))
    checkpoint = with_keys(tokenizer_keys(folder.load_tokenizer(), pre))
    for text in [*TEXTS, "a<|endoftext|> <|im_start|>b"]:
        assert checkpoint.load_tokenizer().encode(text) == original.encode(text).ids
    ours, theirs = Vocabulary.of(checkpoint), Vocabulary.of(folder)
    assert (ours.pieces, ours.special) == (theirs.pieces, theirs.special)


@pytest.mark.parametrize("pre", sorted(SPLITTINGS.keys() & GGUF_PRE_TOKENIZER_SPLITS.keys() - {"pixtral"}))
def test_text_is_split_as_by_the_patterns_in_transformers(pre):
    (pattern,) = SPLITTINGS[pre].patterns
    ours, theirs = (
        pre_tokenizers.Split(Regex(each), "isolated") for each in (pattern, GGUF_PRE_TOKENIZER_SPLITS[pre])
    )
    assert list(map(ours.pre_tokenize_str, TEXTS)) == list(map(theirs.pre_tokenize_str, TEXTS))


def test_added_tokens_stay_whole_and_the_filling_is_dropped(with_keys, tmp_path):
    original = reasoning_tokenizer()
    keys = tokenizer_keys(original)
    keys["tokenizer.ggml.tokens"] += ["[PAD402]"]
    keys["tokenizer.ggml.token_type"] += [5]
    checkpoint, text = with_keys(keys), "<|im_start|>a<think> b</think>"
    assert checkpoint.load_tokenizer().encode(text) == original.encode(text)
    ours, theirs = Vocabulary.of(checkpoint), vocabulary_of(original, tmp_path / "original")
    assert (ours.pieces, ours.special) == (theirs.pieces, theirs.special)


@pytest.mark.parametrize("role", ["padding", "unknown", "bos"])
def test_ordinary_text_stays_text_when_a_role_points_at_it(with_keys, role):
    original, text = reasoning_tokenizer(), "Hello!! if (a != b) yes!"
    keys = {f"tokenizer.ggml.{role}_token_id": original.convert_tokens_to_ids("!")}
    checkpoint = with_keys(tokenizer_keys(original) | keys)
    assert (ids := checkpoint.load_tokenizer().encode(text)) == original.encode(text)
    assert checkpoint.load_tokenizer().decode(ids, skip_special_tokens=True) == text


def test_turn_markers_that_are_typed_as_text_are_still_markers(with_keys):
    original, text = reasoning_tokenizer(), "<|im_start|>a<|im_end|>"
    start, _, end = ids = original.encode(text)
    keys = tokenizer_keys(original) | {"tokenizer.ggml.eos_token_id": 0}
    keys["tokenizer.ggml.token_type"][start] = keys["tokenizer.ggml.token_type"][end] = 1
    checkpoint = with_keys(keys)
    assert checkpoint.load_tokenizer().encode(text) == ids
    assert end in Vocabulary.of(checkpoint).end_tokens


@pytest.mark.parametrize(("pre", "composes", "whole"), [("qwen2", True, False), ("llama-bpe", False, True)])
def test_what_the_name_of_the_splitting_implies(with_keys, pre, composes, whole):
    keys = tokenizer_keys(reasoning_tokenizer(), pre)
    keys["tokenizer.ggml.tokens"] += ["zqz"]  # which no merge makes
    keys["tokenizer.ggml.token_type"] += [1]
    keys |= {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.add_bos_token": None}
    tokenizer = with_keys(keys).load_tokenizer()
    assert (tokenizer.encode("e\u0301") == tokenizer.encode("é")) == composes
    assert tokenizer.tokenize("zqz") == (["zqz"] if whole else list("zqz"))
    assert tokenizer.encode("") == ([1] if whole else [])


@pytest.mark.parametrize(
    ("prefix", "defined"), [(True, []), (False, ["▁▁", "▁▁▁", "\n\n", "<b>"])], ids=["llama", "gemma"]
)
def test_sentencepiece(with_keys, prefix, defined):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=trained,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefix,
        user_defined_symbols=defined,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    pieces = original.id_to_piece(list(range(420)))
    kinds = [2, 3, 3, *[4] * len(defined), *[6] * 256, *[1] * (420 - 259 - len(defined))]
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": [piece.replace("▁", " ") if piece in defined else piece for piece in pieces],
        "scores": [-1000.0 if piece in defined else original.get_score(i) for i, piece in enumerate(pieces)],
        "token_type": kinds,
        "merges": None,
        "add_bos_token": None,
        "add_space_prefix": prefix,
        "bos_token_id": 1,
    }
    checkpoint = with_keys({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    tokenizer, vocabulary = checkpoint.load_tokenizer(), Vocabulary.of(checkpoint)
    # Longer runs of spaces are cut in other places by Gemma's own tokenizer.json too.
    for text in [text for text in TEXTS if not defined or " " * 4 not in text]:
        assert (ids := tokenizer.encode(text)) == original.encode(text, add_bos=True)
        assert tokenizer.decode(ids[1:]) == text
        assert vocabulary.decode(ids) == " " * (prefix and text != "") + text


def stored(architecture, keys):
    return read_tokenizer(Header(keys | {"general.architecture": architecture}, {}), "model.gguf")


def test_gemma_4s_tokenizer_equals_that_of_transformers(with_keys):
    keys = tokenizer_keys(sentencepiece_tokenizer())
    tokens, merges = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.merges"]
    original = GemmaTokenizer(
        vocab={text: token for token, text in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        **dict.fromkeys(("unk_token", "pad_token", "mask_token"), "<unk>"),
        bos_token="<s>",
        eos_token="</s>",
    )
    original.add_tokens(["<|channel>"], special_tokens=True)
    tokens.append("<|channel>")
    keys["tokenizer.ggml.token_type"].append(4)  # the converter's doing
    checkpoint = with_keys(keys | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.pre": None})
    tokenizer, vocabulary = checkpoint.load_tokenizer(), Vocabulary.of(checkpoint)
    for text in TEXTS:
        ids = tokenizer.encode(f"{text}<|channel>{text}")
        assert ids == [1, *original.encode(f"{text}<|channel>{text}", add_special_tokens=False)]
        assert vocabulary.decode(ids) == 2 * text


@pytest.mark.parametrize(
    ("architecture", "ends"),
    [
        ("llama", ""),
        ("phi3", "<|end|>"),
        ("gpt-oss", "<|return|> <|call|>"),
        ("gemma4", "<eos> <turn|> <|tool_response>"),
    ],
)
def test_each_architecture_has_its_own_end_tokens(architecture, ends):
    original = byte_level_tokenizer(
        special=("<|end|>", "<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>")
    )
    found = original.convert_ids_to_tokens(stored(architecture, tokenizer_keys(original)).end_tokens())
    assert found == ["<|endoftext|>", "<|im_end|>", *ends.split()]


@pytest.mark.parametrize(("architecture", "swallows"), [("phi3", True), ("llama", False)])
def test_phi_3s_markers_swallow_the_space_after_them(architecture, swallows):
    keys = tokenizer_keys(sentencepiece_tokenizer())
    scores = [0.0] * len(keys["tokenizer.ggml.tokens"])
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores}
    encode = build_tokenizer(stored(architecture, keys)).encode
    assert (encode("</s>\nthe").ids == encode("</s>the").ids) == swallows
    assert encode("<s>\nthe").ids != encode("<s>the").ids


def test_a_file_may_ask_for_composed_characters(with_keys):
    keys = tokenizer_keys(reasoning_tokenizer()) | {"tokenizer.ggml.normalizer.nfc": True}
    tokenizer = with_keys(keys).load_tokenizer()
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")
