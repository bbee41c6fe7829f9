"""The adapters that the settings name: those of `adapters`, and `model` itself if it is one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from sameseed.core.checkpoint import Checkpoint, files
from sameseed.core.checkpoint.adapter import Adapter, open_adapter
from sameseed.core.errors import SetupError
from sameseed.core.fingerprint import check_expected
from sameseed.core.settings import Settings


class TakesAdapters(Protocol):
    fingerprint: str

    def add_adapter(self, adapter: Adapter) -> None: ...


def with_adapters(settings: Settings, checkpoint: Checkpoint) -> tuple[Settings, dict[str, Adapter]]:
    """Read the adapters, by name. Use the settings returned from here on.

    If `model` is an adapter, they name its base instead, and each served name is an adapter's.
    """
    if checkpoint.adapter:
        settings = _on_its_base(settings, checkpoint, checkpoint.adapter)
    by_location: dict[str, Adapter] = {}
    for name, location in settings.adapters.items():
        if location not in by_location:
            with naming(name):
                by_location[location] = open_adapter(location, settings.max_adapter_rank)
    return settings, {name: by_location[location] for name, location in settings.adapters.items()}


def add_adapters(engine: TakesAdapters, settings: Settings, adapters: Mapping[str, Adapter]) -> None:
    for name, adapter in adapters.items():
        with naming(name):
            engine.add_adapter(adapter)
    if own := adapters.get(settings.names[0]):
        check_expected(settings, engine.fingerprint, own.digest)


def digests_of(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    return {name: adapter.digest for name, adapter in adapters.items()}


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"adapter {name!r}: {error}") from None


def _on_its_base(settings: Settings, base: Checkpoint, adapter: Path) -> Settings:
    # Fine-tuning often gives a model its first chat template, which trainers save beside the adapter.
    template = _template_in(adapter)
    return replace(
        settings,
        model=base.name,
        revision=base.revision,
        served_model_name=settings.names,
        adapters=dict.fromkeys(settings.names, str(adapter)) | settings.adapters,
        chat_template=settings.chat_template or (template if template != _template_in(base.folder) else None),
    )


def _template_in(folder: Path) -> str | None:
    if (folder / files.CHAT_TEMPLATE).is_file():
        return files.read_text(folder / files.CHAT_TEMPLATE) or None
    template = files.read_json(folder / files.TOKENIZER_CONFIG).get("chat_template")
    return template if template and isinstance(template, str) else None
