"""Ways to write replies without a model."""

import codecs

import numpy as np
from msgspec.structs import replace

from sameseed.core.messages import Request
from sameseed.core.tokens.masks import unpack
from sameseed.core.watermark.noise import words
from sameseed.frontend.reply.renderer import Renderer
from sameseed.workers.rules import Rules

HUB_NAMES = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def request(**fields):
    return Request(**{"id": "r", "prompt": (1,), "seed": 0, "max_tokens": 1000} | fields)


def complete_characters(data):
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def random_split(rng, text, vocabulary):
    """Any of the ways in which ordinary tokens spell `text`."""
    data, tokens = text.encode(), []
    while data:
        first = vocabulary.spell(data[: rng.randint(1, 8)])[0]
        if first not in vocabulary.special:
            tokens.append(first)
            data = data[len(vocabulary.pieces[first]) :]
    return tokens


def allowed(restriction, vocabulary):
    if restriction.forced is not None:
        return [restriction.forced]
    if restriction.bans is None:
        return list(range(vocabulary.size))
    return np.flatnonzero(~unpack(restriction.bans, vocabulary.size)).tolist()


def follow(request, vocabulary, wishes):
    """What the engine makes of a model that writes `wishes` unless a token is forced: ids and finish."""
    rules, tokens, wishes = Rules(request, vocabulary), [], list(wishes)
    while rules.finish is None and wishes:
        forced = rules.restrictions()[0].forced
        tokens.append(wishes.pop(0) if forced is None else forced)
        rules.push(tokens[-1])
    return tokens, rules.finish


def sample(rng, request, vocabulary, favourites=()):
    """A whole reply from a model that picks any allowed token, and one of `favourites` when it can."""
    rules, tokens = Rules(request, vocabulary), []
    while rules.finish is None:
        options = allowed(rules.restrictions()[0], vocabulary)
        liked = sorted(set(favourites).intersection(options))
        tokens.append(rng.choice(liked if liked and rng.random() < 0.7 else options))
        rules.push(tokens[-1])
    return tokens, rules.finish


def render(request, vocabulary, tokens, **options):
    return Renderer(request, vocabulary, **options).push(tokens, last=True)


def stream(renderer, tokens):
    return [renderer.push([token], last=count == len(tokens)) for count, token in enumerate(tokens, 1)]


def assert_state_is_a_function_of_the_tokens(rng, request, vocabulary, tokens):
    """Running on, continuing from any cut and verifying drafts must all give the same restrictions."""

    def options(restrictions):
        return [allowed(restriction, vocabulary) for restriction in restrictions]

    plain, expected = Rules(request, vocabulary), []
    for token in tokens:
        expected += options(plain.restrictions())
        plain.push(token)
    drafting = Rules(request, vocabulary)
    for cut, token in enumerate(tokens):
        drafting.restrictions([*tokens[cut : cut + rng.randrange(3)], rng.randrange(vocabulary.size)])
        assert options(drafting.restrictions(tokens[cut : cut + 3])) == expected[cut : cut + 4]
        drafting.push(token)
        continued = Rules(replace(request, reply=tuple(tokens[:cut])), vocabulary)
        assert options(continued.restrictions()) == [expected[cut]]
    assert drafting.finish == plain.finish == Rules(replace(request, reply=tuple(tokens)), vocabulary).finish


def marked_reply(key, candidates, length, width=4):
    """From a model that offers 16 equally likely tokens at each position."""
    rng, tokens = np.random.default_rng(0), [-1] * width
    for _ in range(length):
        offered = rng.choice(np.array(candidates), 16)
        tokens.append(int(offered[words(key, np.tile(tokens[-width:], (16, 1)), offered).argmax()]))
    return tokens[width:]
