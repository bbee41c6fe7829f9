"""The flags of `sameseed batch` that say how to read its input."""

import io
from dataclasses import dataclass

from sameseed.core.errors import SetupError

TAB_SPELLINGS = ("tab", "\\t")


@dataclass(frozen=True)
class InputOptions:
    """Raises `SetupError` for a value that cannot work, or for two that contradict each other."""

    template: str | None = None
    system: str | None = None
    prompt_template: str | None = None
    id_column: str | None = None
    separator: str | None = None
    header_line: int | None = None
    encoding: str | None = None
    limit: int | None = None
    no_quotes: bool = False
    model_column: str | None = None

    def __post_init__(self) -> None:
        if self.prompt_template is not None and (self.template, self.system) != (None, None):
            raise SetupError("--prompt-template makes a bare prompt, so it takes no --template or --system.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise SetupError(
                f"--separator must be tab or one character, but no quote: not {self.separator!r}."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise SetupError(f"--encoding {self.encoding!r} is unknown. Try cp1252 or utf-16.") from None

    @property
    def delimiter(self) -> str | None:
        """The separator as a character."""
        return "\t" if self.separator in TAB_SPELLINGS else self.separator

    @property
    def concern_csv(self) -> bool:
        return bool(self.separator or self.header_line or self.no_quotes)

    @property
    def concern_rows(self) -> bool:
        given = self.template, self.system, self.prompt_template, self.id_column, self.model_column
        return any(each is not None for each in given)
