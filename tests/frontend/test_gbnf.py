"""Each character of a GBNF grammar means what it does in llama.cpp."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from sameseed.core.errors import RequestError
from sameseed.frontend.grammar.grammar import from_grammar

BYTES = LLTokenizer("byte")


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("body", "accepted", "refused"),
    [
        (r'"d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
        (r"[\u0410-\u044f]{3}", ["Мир"], ["Mup", "Ми"]),
        (r'"a\[b\]"', ["a[b]"], [r"a\[b\]"]),
        (r'"\U0001F600\x41\xe9\u0000\t\r\n\\\"\-"', ['😀Aé\0\t\r\n\\"-'], []),
        (r'"\\u0041" "\u2028\u0085"', ["\\u0041\u2028\x85"], ["A\u2028\x85"]),
        (r"[\[\]\\\"/]+", ['[]\\"/'], ["a"]),
        (r"[a\-c] [a\x2dc] [+-] [\x5ea]", ["---^", "ac+a"], ["b--^", "-b-^", "---b"]),
        ("[a&&b] [+--] [~~x] [[:a]", ["&,~[", "b-x:"], ["c,~["]),
        (r'[^"\\\x7F\x00-\x1F]', ["é", "^"], ['"', "\\", "\x7f", "\n"]),
        (r"[^\uD800-\uDFFFa] [\u0100-\uD900]", ["b\ud7ff"], ["a\u0100", "b\ue000"]),
        ('"." . [.] # a "comment" with [ and \\q', [".\n.", ".😀."], ["a..", "..a"]),
        ('"#" [#] "a\nb"', ["##a\nb"], ["#"]),
    ],
)
def test_what_a_grammar_matches(body, accepted, refused):
    grammar = from_grammar(f"root ::= {body}", "grammar")
    assert [text for text in accepted + refused if accepts(grammar, text)] == accepted


def test_every_escaped_code_point_of_the_first_blocks_is_itself():
    text = "".join(map(chr, range(0x180)))
    escapes = [f"\\u{ord(character):04x}" for character in text]
    assert accepts(from_grammar(f'root ::= "{"".join(escapes)}"', "grammar"), text)
    assert accepts(from_grammar(f"root ::= [{'] ['.join(escapes)}]", "grammar"), text)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (r"[\d]", r"escape sequence \\d"),
        (r'"\u12"', r"escape sequence \\u"),
        (r'"\uD800"', r"U\+D800 is not a character"),
        (r'"\U00110000"', r"U\+110000 is not a character"),
        ('"open', "end of input"),
        ("[" * 60_000, "end of input"),
    ],
    ids=range(6),
)
def test_a_bad_escape_or_an_open_quote_is_refused(body, reason):
    with pytest.raises(RequestError, match=f"^grammar is not valid GBNF: .*{reason}"):
        from_grammar(f"root ::= {body}", "grammar")
