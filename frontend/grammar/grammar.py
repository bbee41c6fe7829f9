"""Response formats as checked llguidance grammars, all in its Lark dialect."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from sameseed.core.errors import RequestError
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.grammar.gbnf import respell
from sameseed.frontend.grammar.trial import trials

# One space, or a new line and its indentation. With no bound, a model can write whitespace for ever.
WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"
# By default llguidance allows one tokenization of fixed text, so a ban on one of its tokens would leave none.
LLGUIDANCE_OPTIONS = '%llguidance {"no_forcing": true}'
MAX_GBNF_LENGTH = 64 << 10  # the converter's time grows with the square of this

Schema = dict[str, Any] | bool | str


def from_json_schema(schema: Schema, param: str) -> str:
    """`schema` may also be the JSON text of one."""
    return _checked(f"start: {json_rule(schema, param)}", param)


def from_regex(pattern: str, param: str) -> str:
    from llguidance import regex_to_lark

    _check_text(pattern, param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError(f"{param} ends in the middle of an escape", param)
    body = regex_to_lark(pattern, "d")  # \d means 0 to 9, not the digits of every script
    return _checked(f"start: /{body}/" if body else 'start: ""', param)


def from_choice(choices: Sequence[str], param: str) -> str:
    if not choices:
        raise RequestError(f"{param} must have at least one choice", param)
    for choice in choices:
        _check_text(choice, param)
    # The choices form one terminal, since as rules they would count against llguidance's parser item limit.
    return _checked(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}", param)


def from_grammar(text: str, param: str) -> str:
    """From Lark or GBNF."""
    _check_text(text, param)
    if re.search(r"(?m)^[ \t]*root\s*::=", text):
        text = _gbnf_as_lark(text, param)
    elif not re.search(r"(?m)^[ \t]*[?!]?start\b", text):
        raise RequestError(f"{param} needs a first rule: 'start:' in Lark, or 'root ::=' in GBNF", param)
    return _checked(text, param, own_text=True)


def _gbnf_as_lark(text: str, param: str) -> str:
    if len(text) > MAX_GBNF_LENGTH:
        raise RequestError(f"{param} is over {MAX_GBNF_LENGTH} characters of GBNF; use Lark", param)
    try:
        lark, error = trials.verdict("from_gbnf", respell(text))
    except ValueError as bad_escape:
        lark, error = "", str(bad_escape)
    if error:
        raise RequestError(f"{param} is not valid GBNF: {error}", param)
    return lark


def json_rule(schema: Schema, param: str = "tools") -> str:
    """Lark for a JSON value that fits `schema`."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, bool):
            parsed = {"allOf": [parsed]}
        options = parsed.get("x-guidance", {}) if isinstance(parsed, dict) else None
        if not isinstance(options, dict):
            raise ValueError("a schema, and its x-guidance if any, must be an object")
        if options.get("whitespace_flexible") is not False:
            options = {"whitespace_pattern": WHITESPACE} | options
        return "%json " + json.dumps(parsed | {"x-guidance": options}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{param} is not a valid JSON schema: {error}", param) from error


def literal(text: str, vocabulary: Vocabulary) -> str:
    """Lark for fixed text, in which a special token's name stands for that token."""
    parts = []
    for special, run in groupby(vocabulary.spell(text.encode()), vocabulary.special.__contains__):
        tokens = list(run)
        parts += [f"<[{token}]>" for token in tokens] if special else [json.dumps(vocabulary.decode(tokens))]
    return " ".join(parts) or '""'


def _checked(lark: str, param: str, *, own_text: bool = False) -> str:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(f"{lark}\n{LLGUIDANCE_OPTIONS}\n")
    if error := trials.verdict("check", grammar).error:
        # A line and column help only in text that the user wrote.
        reason = error if own_text else re.sub(r"^(at )?\d+\(\d+\): ", "", error)
        raise RequestError(f"{param} cannot be used: {reason}", param)
    return grammar


def _check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} holds a lone surrogate, which is not text", param) from error
