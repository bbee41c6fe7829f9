"""New weights for a running engine, from a folder or from named tensors."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sameseed.core.checkpoint import Checkpoint, open_checkpoint
from sameseed.core.checkpoint.file_hashes import file_hash
from sameseed.core.checkpoint.files import CONFIG, OLDER_TOKENIZER, SMALL_FILES, WEIGHT_INDEX, matching
from sameseed.core.errors import SetupError
from sameseed.core.fingerprint import derived
from sameseed.core.settings import Settings
from sameseed.workers.engine import Engine
from sameseed.workers.model.configs import spec_of
from sameseed.workers.model.formats import open_weights
from sameseed.workers.model.formats.names import usual_name
from sameseed.workers.model.reloading import Reload
from sameseed.workers.startup import fingerprint_of, torch_defaults

Pairs = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TEXT_FILES = tuple({*SMALL_FILES, *OLDER_TOKENIZER} - {CONFIG, WEIGHT_INDEX})


@dataclass(frozen=True)
class WeightUpdate:
    reload: Reload
    folder_fingerprint: str  # that of the checkpoint without the replacements
    digests: dict[str, str]  # of the replacements

    @property
    def fingerprint(self) -> str:
        return derived(self.folder_fingerprint, repr(sorted(self.digests.items())) if self.digests else None)


class WeightUpdates:
    """Make one right after the engine has loaded. Apply or drop each update before preparing the next."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, engine: Engine) -> None:
        self._settings, self._engine = settings, engine
        self._first_fingerprint, self._first_text = engine.fingerprint, _text_side(checkpoint)
        self._coding = _coding_of(checkpoint)
        self._current = WeightUpdate(self._reload(checkpoint, {}, None), engine.fingerprint, {})

    def prepare(self, source: str | os.PathLike[str] | Pairs) -> WeightUpdate:
        """Read and check everything, on any thread. It changes nothing."""
        if isinstance(source, str | os.PathLike):
            update = self._from_folder(os.fspath(source))
        elif isinstance(source, Iterable):
            pairs = source.items() if isinstance(source, Mapping) else source
            update = self._from_pairs(dict(filter(None, map(_copied, pairs))))
        else:
            raise SetupError(
                f"weights must be a folder, or pairs such as named_parameters(), not {type(source).__name__}"
            )
        with torch_defaults():
            update.reload.rehearse(self._engine.decoder)
        return update

    @torch_defaults()
    def apply(self, update: WeightUpdate) -> None:
        """On the engine's thread, while it is idle."""
        if update.reload.changed is None:
            _check_unchanged(update.reload.checkpoint)
        self._engine.reload(update.reload, update.fingerprint)
        self._current = update

    @torch_defaults()
    def _from_folder(self, folder: str) -> WeightUpdate:
        checkpoint, decoder = open_checkpoint(folder, weights=True), self._engine.decoder
        if checkpoint.adapter:  # what was opened is its base
            raise SetupError(f"{folder!r} is a PEFT adapter, not a whole model: load it as an adapter")
        spec = spec_of(checkpoint, self._engine.context_length)
        if differing := [name for name, value in vars(spec).items() if value != getattr(decoder.spec, name)]:
            raise SetupError(
                f"{folder!r} has another architecture than the model's: {', '.join(differing)} differ"
            )
        if _coding_of(checkpoint) != self._coding:
            raise SetupError(f"{folder!r} is not quantized as the model is, so it needs a fresh start")
        reload = self._reload(checkpoint, {}, None)
        if _text_side(checkpoint) == self._first_text:  # then the engine is the one that a start would give
            fingerprint = fingerprint_of(self._settings, checkpoint, replace(decoder, dtype=reload.dtype))
        else:
            fingerprint = derived(self._first_fingerprint, checkpoint.identity)
        return WeightUpdate(reload, fingerprint, {})

    @torch_defaults()
    def _from_pairs(self, given: dict[str, Tensor]) -> WeightUpdate:
        """They replace some of the checkpoint's, and are kept, since later ones may be fused with them."""
        current = self._current
        if not given:
            raise SetupError("there are no tensors of the text model to update it with")
        checkpoint = current.reload.checkpoint
        _check_unchanged(checkpoint)  # the other tensors are read from it again
        replacements = current.reload.replacements | given
        digests = current.digests | {name: _digest(tensor) for name, tensor in given.items()}
        new_table = given.keys() & {"embed_tokens.weight", "wte.weight"}
        if self._engine.decoder.spec.tied and new_table and "lm_head.weight" not in given:
            replacements["lm_head.weight"], digests["lm_head.weight"] = None, ""  # it would be the old table
        return WeightUpdate(
            self._reload(checkpoint, replacements, set(given)), current.folder_fingerprint, digests
        )

    def _reload(
        self, checkpoint: Checkpoint, replacements: dict[str, Tensor | None], changed: set[str] | None
    ) -> Reload:
        settings, decoder = self._settings, self._engine.decoder
        dtype = open_weights(checkpoint, replacements).dtype if settings.dtype == "auto" else decoder.dtype
        if decoder.kernels.activation_dtype(dtype) != decoder.activation_dtype:
            raise SetupError(
                f"the new weights are {dtype} and the model's {decoder.dtype}: set dtype to convert them"
            )
        return Reload(
            checkpoint=checkpoint,
            replacements=replacements,
            changed=changed,
            quantize=settings.quantize,
            dtype=dtype,
            context=self._engine.context_length,
        )


def _check_unchanged(checkpoint: Checkpoint) -> None:
    try:
        open_checkpoint(checkpoint.name, checkpoint.revision)
    except SetupError as error:
        raise SetupError(f"an update reads {checkpoint.name!r} again, which has changed: {error}") from None


def _copied(pair: tuple[str, Tensor]) -> tuple[str, Tensor] | None:
    """A trainer goes on changing its own tensors."""
    match pair:
        case (str(name), Tensor() as tensor) if tensor.dtype in _FLOATS:
            usual = usual_name(name)
            return (usual, tensor.detach().to("cpu", copy=True).contiguous()) if usual else None
    raise SetupError("each weight must be a pair of a name and a tensor of float32, float16 or bfloat16")


def _digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()}"


def _coding_of(checkpoint: Checkpoint) -> tuple[bool, bool]:
    """What of the weights' format the arithmetic and the memory's division were chosen for."""
    return checkpoint.is_quantized(), open_weights(checkpoint).integer_coded


def _text_side(checkpoint: Checkpoint) -> object:
    """What an update does not take from a folder: the tokenizer, the templates and the sampling defaults."""
    files = {path.name: file_hash(path) for path in matching(checkpoint.folder, _TEXT_FILES)}
    # A GGUF file holds all of these itself.
    return (files, checkpoint.generation) if type(checkpoint) is Checkpoint else checkpoint.identity
