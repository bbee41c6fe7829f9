"""Text with `{name}` where a row's cell goes. `str.format` is not used, since it reaches attributes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from sameseed.core.errors import SetupError

BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
# Text that looks like a path is taken for one, or a mistyped path would go to the model.
FILE_NAME = re.compile(r"[^\s{}]+\.(txt|md)|[\w./~-]+\.[a-z]\w*", re.IGNORECASE | re.ASCII)
ESCAPE_ADVICE = "For a brace that is only text, write {{ or }}"


class Template:
    def __init__(self, flag: str, given: str) -> None:
        """`given` is the text, or the path of a file that holds it."""
        self.flag, self.text = flag, _read(flag, given)
        self.names: list[str] = []
        self._texts = [""]  # before, between and after the names
        end = 0
        for match in BRACES.finditer(self.text):
            self._texts[-1] += self.text[end : match.start()]
            end = match.end()
            if match[1] is not None:
                if not match[1].strip():  # it would name the index that pandas saves without a name
                    raise SetupError(f"{flag} has {{}} without a name at character {end}. {ESCAPE_ADVICE}.")
                self.names.append(match[1])
                self._texts.append("")
            elif len(match[0]) == 2:
                self._texts[-1] += match[0][0]
            else:
                raise SetupError(f"{flag} has a lone {match[0]} at character {end}. {ESCAPE_ADVICE}.")
        self._texts[-1] += self.text[end:]

    def fill(self, cells: Mapping[str, str]) -> str:
        rest = (cells[name] + text for name, text in zip(self.names, self._texts[1:], strict=True))
        return self._texts[0] + "".join(rest)


def _read(flag: str, given: str) -> str:
    try:
        # Unlike `Path.exists`, this takes a text that is too long for a file's name.
        if FILE_NAME.fullmatch(given) or (os.path.exists(given) and not Path(given).is_dir()):  # noqa: PTH110
            return Path(given).read_text("utf-8-sig").removesuffix("\n")  # editors add a last line break
        given.encode()
    except OSError as error:
        raise SetupError(f"The {flag} file {given!r} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"{flag} is not UTF-8. Give it as a file that is saved in UTF-8.") from None
    return given
