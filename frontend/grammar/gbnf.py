"""Respells a GBNF grammar so that llguidance's converter reads each character as llama.cpp does.

The converter drops the leading zeros of `\\u00e9`, and copies literals and classes into Lark and regular
expressions, where `\\[`, `&&` and `.` mean other things. It does handle `\\xNN` and unescaped characters.
"""

import re

# A literal or class that is never closed matches too, or the search would start again at each bracket.
_LEXEME = re.compile(r'#[^\r\n]*|"((?:\\.|[^"\\])*)("?)|\[(\^?)((?:\\.|[^\]\\])*)(\]?)|\.', re.DOTALL)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_IN_LITERAL = re.compile(_CHARACTER, re.DOTALL)
_IN_CLASS = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {character: character for character in '\\"[]-'}
_LAST = 0x10FFFF
_BESIDE_SURROGATES = ((0, 0xD7FF), (0xE000, _LAST))


def respell(grammar: str) -> str:
    """Raises `ValueError` for an escape that llama.cpp lacks, or that is no character."""
    return _LEXEME.sub(_respell_lexeme, grammar)


def _respell_lexeme(match: re.Match[str]) -> str:
    literal, quote, negation, members, bracket = match.groups()
    if quote:
        return '"' + "".join(_spell(_read(each)) for each in _IN_LITERAL.findall(literal)) + '"'
    if bracket:
        ranges = [_range(_read(low), _read(high or low)) for low, high in _IN_CLASS.findall(members)]
        return f"[{negation}{''.join(ranges)}]"
    return f"[{_range(0, _LAST)}]" if match[0] == "." else match[0]


def _read(written: str) -> int:
    if len(written) > 2:
        return int(written[2:], 16)
    if len(written) == 2 and written[1] not in _ESCAPES:
        raise ValueError(f"Invalid escape sequence \\{written[1]}")
    return ord(_ESCAPES[written[1]] if len(written) == 2 else written)


def _range(low: int, high: int) -> str:
    """A class may cover code points that are not characters, and a regular expression may not."""
    parts = [(max(low, first), min(high, last)) for first, last in _BESIDE_SURROGATES]
    return "".join("-".join(map(_spell, sorted({start, end}))) for start, end in parts if start <= end)


def _spell(code: int) -> str:
    if not any(first <= code <= last for first, last in _BESIDE_SURROGATES):
        raise ValueError(f"U+{code:04X} is not a character")
    character = chr(code)
    return f"\\x{code:02x}" if code < 0x20 or character in '\\"[]^-&~/\x7f' else character
