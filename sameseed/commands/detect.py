"""`sameseed detect`: look for a watermark in a file."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import typer

from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings.catalog import CATALOG
from sameseed.core.settings.configuration import load_settings, read_environment

if TYPE_CHECKING:
    from sameseed.core.watermark import Detector


def _setting(name: str) -> Any:
    info = CATALOG[name]
    return typer.Option(help=f"As on the server: {info.accepts}.", show_default=str(info.default))


def detect(
    file: Annotated[
        str, typer.Argument(help="A reply's text or token ids, or JSONL of several. - reads standard input.")
    ],
    model: Annotated[
        str | None, typer.Option(help="The model's hub name or folder, for its tokenizer.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The hub's branch, tag or commit.")] = None,
    watermark_key_file: Annotated[str | None, typer.Option(help="A file with the server's key.")] = None,
    watermark_algorithm: Annotated[str | None, _setting("watermark_algorithm")] = None,
    watermark_alpha: Annotated[str | None, _setting("watermark_alpha")] = None,
    watermark_context_width: Annotated[str | None, _setting("watermark_context_width")] = None,
    config: Annotated[Path | None, typer.Option(help="The server's YAML settings.")] = None,
    read_as: Annotated[
        Literal["auto", "text", "ids"], typer.Option(help="auto reads mostly numbers as token ids.")
    ] = "auto",
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, if not Unicode.")] = None,
) -> None:
    """Look for a watermark in each reply, and print its result as a line of JSON. Loads no model weights."""
    from sameseed.core.checkpoint import open_checkpoint
    from sameseed.core.watermark import Detector
    from sameseed.core.watermark.files import read_replies

    flags = {
        "model": model,
        "revision": revision,
        "watermark_key_file": watermark_key_file,
        "watermark_algorithm": watermark_algorithm,
        "watermark_alpha": watermark_alpha,
        "watermark_context_width": watermark_context_width,
    }
    settings = load_settings(config, {name: text for name, text in flags.items() if text is not None})
    detector = Detector(settings)
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        records = read_replies(data, read_as, encoding)
        tokenizer = None
        if any(isinstance(record.reply, str) for record in records):
            if not (model or config or "model" in read_environment()):
                # The default model's tokenizer would silently miss another model's watermark.
                raise RequestError("it holds text, so give --model, whose tokenizer is needed")
            tokenizer = open_checkpoint(settings.model, settings.revision).load_tokenizer()
        results = [_result(record.reply, detector, tokenizer) for record in records]
    except (OSError, RequestError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"{'standard input' if file == '-' else repr(file)}: {reason}") from None
    for record, result in zip(records, results, strict=True):
        print(msgspec.json.encode(record.place | result).decode())


def _result(reply: str | list[int] | None, detector: "Detector", tokenizer: Any) -> dict[str, Any]:
    if reply is None:
        return {"error": "It has neither text nor token ids."}
    detection = detector.detect_text(reply, tokenizer) if isinstance(reply, str) else detector.detect(reply)
    return msgspec.structs.asdict(detection)
