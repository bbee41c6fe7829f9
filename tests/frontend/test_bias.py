import json
import random

import numpy as np
import pytest
import regex

from sameseed.core.errors import RequestError, SetupError
from sameseed.core.tokens.masks import unpack
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.bias import BiasCombiner, normalize, parsing, raw_digest

SIZE = 100
LETTERS = Vocabulary([*(character.encode() for character in "abc第я"), b"<end>"], end_tokens=frozenset({5}))


def meaning(bias, size=SIZE):
    """The banned ids, and the others' biases."""
    if bias is None:
        return set(), {}
    assert len(bias.bans) == 4 * -(-size // 32)
    ids, values = np.frombuffer(bias.ids, "<i4").tolist(), np.frombuffer(bias.values, "<f4").tolist()
    assert ids == sorted(ids)
    return set(np.flatnonzero(unpack(bias.bans, size)).tolist()), dict(zip(ids, values, strict=True))


def random_spelling(rng, entries):
    items = rng.sample(list(entries.items()), len(entries))
    zeros = "0" * rng.choice([0, 0, 2])
    if rng.random() < 0.5:
        content = {f"{zeros}{token}": bias for token, bias in items}
    else:
        content = [
            [rng.choice([token, f"{zeros}{token}"]), rng.choice([False, -100.0]) if bias == -100 else bias]
            for token, bias in items
        ]
    return json.dumps(content, indent=rng.choice([None, 1])).encode()


def test_lists_that_mean_the_same_pack_the_same():
    rng, digests = random.Random(0), {}
    for _ in range(200):
        tokens = rng.sample(range(SIZE), rng.randint(1, 8))
        entries = {token: rng.choice([-100, -99.5, 0, 0.25, 7, 100]) for token in tokens}
        (packed,) = {normalize(random_spelling(rng, entries), SIZE) for _ in range(5)}
        biases = {token: bias for token, bias in entries.items() if bias != -100}
        assert meaning(packed) == (set(entries) - set(biases), biases)
        assert digests.setdefault(packed.digest, entries) == entries


@pytest.mark.parametrize("raw", [b"null", b"{}", b"[]", b" [ ] "])
def test_empty_lists_mean_none(raw):
    assert normalize(raw, SIZE) is None


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        ('{"100": 1}', r'\["100"\].*0 to 99'),
        ('{"-1": 1}', '"-1"'),
        ('{"-0": 1}', '"-0"'),
        ('{"\\u002d0": 1}', '"-0"'),
        ('{" 1": 1}', '" 1"'),
        ('{"1 ": 1}', '"1 "'),
        ('{"+1": 1}', r'"\+1"'),
        ('{"1.0": 1}', '"1.0"'),
        ('{"1e1": 1}', '"1e1"'),
        ('{"1_0": 1}', '"1_0"'),
        ('{"١": 1}', "not a token id"),
        ('{"": 1}', "not a token id"),
        ('{"cat": 1}', '"cat"'),
        ('{"1": 1, "01": 2}', "1 is given twice"),
        ('{"1": 1, "1": 1}', "1 is given twice"),
        ('{"1": false}', "not false"),
        ('{"1": "5"}', 'not "5"'),
        ('{"1": null}', "not null"),
        ('{"1": NaN}', "not NaN"),
        ('{"1": -Infinity}', "not -Infinity"),
        ('{"1": 1e999}', "not Infinity"),
        ('{"1": 100.001}', "not 100.001"),
        ('{"1": -101}', "not -101"),
        ('{"1": {"2": 3}}', "not an object"),
        (f'{{"{"9" * 5000}": 1}}', "outside the vocabulary"),
        (f"[[{2**64}, 1]]", "outside the vocabulary"),
        (f"[[1, {10**400}]]", "from -100 to 100"),
        ("[[1, 1], [true, 1]]", r"\[1\]: true"),
        ("[[false, 1]]", "false is not a token id"),
        ("[[1.0, 1]]", "1.0 is not a token id"),
        ('[["1\\n", 1]]', "not a token id"),
        ("[[-1, 1]]", "-1 is outside"),
        ("[[1, true]]", "not true"),
        ("[[1, false0]]", "not valid JSON"),
        ('[[1, 1], ["1", 1]]', "given twice"),
        ("[[1, 2, 3]]", "not an .id, bias. pair"),
        ('[{"1": 2, "3": 4}]', "not an .id, bias. pair"),
        ("[1, 2]", "not an .id, bias. pair"),
        ('"1"', "must be an object"),
        ("false", "must be an object"),
        ("[" * 100_000, "not valid JSON"),
        (json.dumps([[token, False] for token in range(SIZE)]), "whole vocabulary"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals_name_the_entry(raw, named):
    with pytest.raises(RequestError, match=f"^logit_bias.*{named}") as refusal:
        normalize(raw.encode(), SIZE)
    assert (refusal.value.status, refusal.value.param) == (400, "logit_bias")
    assert len(refusal.value.message) < 250


def test_the_quick_reader_accepts_nothing_that_the_careful_one_reads_otherwise():
    rng, accepted = random.Random(0), 0
    for _ in range(4000):
        raw = bytearray(random_spelling(rng, {token: rng.choice([-100, 1.5]) for token in (1, 10, 11)}))
        at = rng.randrange(len(raw))
        raw[at : at + rng.randrange(2)] = rng.choice([b"", b"false", *(bytes([b]) for b in b'01-+.e" :,\\')])
        if quick := parsing._read_quickly(bytes(raw), SIZE):
            np.testing.assert_array_equal(quick, parsing._read_carefully(bytes(raw), SIZE))
            accepted += 1
    assert accepted > 300


def test_a_list_of_tens_of_thousands():
    banned = set(random.Random(0).sample(range(151_936), 65_929))
    packed = normalize(json.dumps(dict.fromkeys(banned, -100)).encode(), 151_936)
    assert meaning(packed, 151_936) == (banned, {})


def test_the_raw_digest_tells_bytes_and_vocabularies_apart():
    digests = [raw_digest(b"[[1,0]]", LETTERS), raw_digest(b"[[1,false]]", LETTERS)]
    assert len({*digests, raw_digest(b"[[1,0]]", Vocabulary([b"a", b"b"]))}) == 3


def combined(inline, presets=None, **others):
    packed = normalize(json.dumps(inline).encode(), LETTERS.size)
    return BiasCombiner(LETTERS, presets or {}).combine(packed, **others)


def test_an_inline_entry_replaces_a_preset_bias_and_never_lifts_a_ban():
    presets = {"p": {"logit_bias": {0: 5, 1: 5, 2: -100, 5: 1}, "ban_scripts": ["Han"]}}
    packed = combined({0: -1, 1: 0, 2: 100, 3: 100}, presets, preset="p", ban_scripts=["Cyrillic"])
    assert meaning(packed, LETTERS.size) == ({2, 3, 4}, {0: -1, 5: 1})


def test_every_way_to_the_same_bans_gives_the_same_packed_list():
    ways = {
        combined({3: -100, 0: 0}),
        combined({3: 4}, ban_scripts=["han", "Hani"]),
        combined(None, allowed_token_ids=[0, 1, 2, 4, 5, 5]),
        combined(None, {"p": {"logit_bias": [[3, False]]}}, preset="p"),
    }
    assert ways == {normalize(b"[[3, false]]", LETTERS.size)}
    assert combined({0: -0.0}) is None
    assert combined(None, {"p": {}}, preset="p") is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"preset": "gone"}, "logit_bias_preset"),
        ({"ban_scripts": ["Klingon"]}, "ban_scripts"),
        ({"ban_scripts": ["Han}|."]}, "ban_scripts"),
        ({"ban_scripts": [""]}, "ban_scripts"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [0, -1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [0, 2**70]}, "allowed_token_ids"),
    ],
)
def test_refusals_in_combining(fields, param):
    with pytest.raises(RequestError, match=param) as refusal:
        combined({1: -100}, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    "preset", [{"bias": {}}, {"logit_bias": {9: 1}}, {"ban_scripts": "Han"}, {"ban_scripts": ["Elvish"]}]
)
def test_a_bad_preset_stops_the_start(preset):
    with pytest.raises(SetupError, match=r"logit_bias_presets\['mine'\]"):
        BiasCombiner(LETTERS, {"mine": preset})


@pytest.mark.parametrize(
    ("name", "script"), [("smol", "Han"), ("gpt2", "Cyrillic"), ("sentencepiece", "Latin")]
)
def test_a_script_bans_the_tokens_that_hold_or_could_begin_its_characters(name, script, vocabulary_named):
    vocabulary, pattern = vocabulary_named(name), regex.compile(rf"\p{{Script={script}}}")
    members = [character.encode() for character in pattern.findall("".join(map(chr, range(0x40000))))]
    starts = {member[:length] for member in members for length in range(1, len(member))}
    expected = {
        token
        for token, piece in enumerate(vocabulary.pieces)
        if pattern.search(piece.decode(errors="replace")) or starts & {piece[-1:], piece[-2:], piece[-3:]}
    }
    packed = BiasCombiner(vocabulary, {}).combine(None, ban_scripts=[script])
    assert meaning(packed, vocabulary.size) == (expected - vocabulary.special, {})
