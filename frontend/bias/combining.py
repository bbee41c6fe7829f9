"""Merge a request's bias list, preset, banned scripts and allowed ids into one packed list."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sameseed.core.errors import RequestError, SetupError
from sameseed.core.messages import PackedBias
from sameseed.core.tokens.masks import Flags, unpack
from sameseed.core.tokens.packing import pack_bias
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.bias.parsing import normalize
from sameseed.frontend.bias.scripts import script_tokens

PRESET_KEYS = ("logit_bias", "ban_scripts")


class BiasCombiner:
    def __init__(
        self,
        vocabulary: Vocabulary,
        presets: Mapping[str, Mapping[str, Any]],
        model_biases: Mapping[int, float] | None = None,
    ) -> None:
        """`model_biases`, by token, lie under every request's."""
        self._vocabulary = vocabulary
        self._models_own = self._pack_models_own(model_biases or {})
        self._presets = {name: self._load_preset(name, preset) for name, preset in presets.items()}
        self._merge_shared = lru_cache(maxsize=32)(self._merge)

    def combine(
        self,
        inline: PackedBias | None,
        *,
        preset: str | None = None,
        ban_scripts: Sequence[str] = (),
        allowed_token_ids: Sequence[int] | None = None,
    ) -> PackedBias | None:
        """`inline` is the request's `logit_bias`. Its entries replace the preset's, but never lift a ban."""
        if preset is not None and preset not in self._presets:
            known = ", ".join(map(repr, self._presets)) or "none"
            message = f"logit_bias_preset {preset[:64]!r} is unknown. This server has: {known}"
            raise RequestError(message, "logit_bias_preset")
        lists = tuple(
            filter(None, (self._models_own, None if preset is None else self._presets[preset], inline))
        )
        scripts = tuple(sorted(set(ban_scripts)))
        if allowed_token_ids is not None:
            return self._merge(lists, scripts, self._not_allowed(allowed_token_ids))
        if not scripts and len(lists) < 2 and all(np.frombuffer(bias.values, "<f4").all() for bias in lists):
            return lists[0] if lists else None
        return self._merge_shared(lists, scripts)

    def _merge(
        self, lists: tuple[PackedBias, ...], scripts: tuple[str, ...], not_allowed: Flags | None = None
    ) -> PackedBias | None:
        size = self._vocabulary.size
        banned, values, param = np.zeros(size, np.bool_), np.zeros(size, np.float32), "logit_bias"
        for bias in lists:
            banned |= unpack(bias.bans, size)
            values[np.frombuffer(bias.ids, "<i4")] = np.frombuffer(bias.values, "<f4")
        for name in scripts:
            banned, param = banned | script_tokens(name, self._vocabulary), "ban_scripts"
        if not_allowed is not None:
            banned, param = banned | not_allowed, "allowed_token_ids"
        return pack_bias(banned, values != 0, values, param)

    def _not_allowed(self, allowed: Sequence[int]) -> Flags:
        size = self._vocabulary.size
        for token in (min(allowed, default=0), max(allowed, default=0)):
            if not 0 <= token < size:
                message = (
                    f"allowed_token_ids: {token} is outside the vocabulary, whose ids are 0 to {size - 1}"
                )
                raise RequestError(message, "allowed_token_ids")
        others = np.ones(size, np.bool_)
        others[np.array(allowed, np.int64)] = False
        return others

    def _pack_models_own(self, biases: Mapping[int, float]) -> PackedBias | None:
        values = np.zeros(self._vocabulary.size)
        tokens = [token for token in biases if token < len(values)]  # the others are never sampled
        values[tokens] = [biases[token] for token in tokens]
        banned = values < np.finfo(np.float32).min
        try:
            return pack_bias(
                banned, values != 0, np.where(banned, 0, values).astype(np.float32), "suppress_tokens"
            )
        except RequestError as error:
            raise SetupError(f"generation_config.json: {error}") from None

    def _load_preset(self, name: str, preset: Mapping[str, Any]) -> PackedBias | None:
        where = f"logit_bias_presets[{name!r}]"
        if unknown := [key for key in preset if key not in PRESET_KEYS]:
            raise SetupError(
                f"{where} has the key {unknown[0]!r}; a preset takes {' and '.join(PRESET_KEYS)}"
            )
        scripts = preset.get("ban_scripts") or []
        if not isinstance(scripts, list | tuple) or not all(isinstance(script, str) for script in scripts):
            raise SetupError(f"{where}: ban_scripts must be a list of names")
        try:
            bias = normalize(json.dumps(preset.get("logit_bias")).encode(), self._vocabulary.size)
            return self._merge((bias,) if bias else (), tuple(scripts))
        except (RequestError, TypeError) as error:
            raise SetupError(f"{where}: {error}") from error
