"""From a model's `quantization_config` to the schemes that its matrices may have. It needs no weights."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from sameseed.core.checkpoint.fields import Size
from sameseed.core.checkpoint.files import CONFIG, MODELOPT_CONFIG, Json, checked, read_json
from sameseed.core.errors import SetupError

ALL = 2**31  # as a block's height or width: the whole matrix
ALREADY_QUANTIZED = "quantize is set, but the model is already quantized"

Layout = Literal["packed", "int8", "awq", "gptq", "gptq_v2", "fp8", "nvfp4", "modelopt_nvfp4", "mxfp4"]


@dataclass(frozen=True)
class Scheme:
    """One way in which a checkpoint stores matrices."""

    layout: Layout
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale
    zero_points: bool = False
    reordered: bool = False  # a tensor says which group each input is in


class _UnsupportedError(Exception):
    pass


def read_schemes(config: Json, folder: Path) -> tuple[Scheme, ...]:
    """Empty if the weights are not quantized."""
    source, content = _find(config, folder)
    if not content:
        return ()
    try:
        stated = checked(content, _Method, source)
        method = stated.quant_method or ("modelopt" if stated.quant_algo else "")
        _require("quant_method", method, _METHODS)
        fields, schemes = _METHODS[method]
        return tuple(dict.fromkeys(schemes(checked(content, fields, source))))
    except _UnsupportedError as error:
        raise SetupError(f"{source}: {error}") from None


def _find(config: Json, folder: Path) -> tuple[str, Any]:
    for part in (config, config.get("text_config") or {}):
        if content := part.get("quantization_config"):
            return f"{CONFIG}: quantization_config", content
    older = config.get("compression_config")
    if isinstance(older, dict) and older.get("quant_method") == "compressed-tensors":
        return f"{CONFIG}: compression_config", older
    content = read_json(folder / MODELOPT_CONFIG)
    return MODELOPT_CONFIG, content and content | {"quant_method": "modelopt"}


def _require(field: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        problem = "it is not stated" if value in (None, "") else f"{value!r:.80} is not supported"
        raise _UnsupportedError(f"{field}: {problem}; these are supported: {', '.join(map(str, supported))}")


def _block(field: str, height: int, width: int | None) -> tuple[int, int]:
    if width == -1:
        return height, ALL
    if width is None or width < 1 or (width != 16 and width % 32):
        raise _UnsupportedError(f"{field}: groups of {width} are not supported, only 16 or a multiple of 32")
    return height, width


class _Method(Struct):
    quant_method: str = ""
    quant_algo: str | None = None  # only ModelOpt writes it, and some versions write no method


class _WeightArguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _WeightArguments | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "fakequant"
    sparsity_config: _Sparsity | None = None
    transform_config: Json | None = None


# For each format of compressed-tensors: its layout for each type and width of number.
_FORMATS: dict[str, dict[str, Layout]] = {
    "pack-quantized": {f"int{bits}": "packed" for bits in range(2, 9)},
    "int-quantized": {"int8": "int8", "int4": "int8"},
    "float-quantized": {"float8": "fp8"},
    "naive-quantized": {"int8": "int8", "float8": "fp8"},
    "nvfp4-pack-quantized": {"float4": "nvfp4"},
    "mxfp4-pack-quantized": {"float4": "mxfp4"},
}


def _compressed_tensors(config: _CompressedTensors) -> Iterator[Scheme]:
    if config.transform_config:
        raise _UnsupportedError("transform_config: rotated weights (SpinQuant, QuIP) are not supported")
    if config.sparsity_config:
        _require("sparsity_config.format", config.sparsity_config.format, ["dense"])
    for group in config.config_groups.values():
        if weights := group.weights:
            name, number = group.format or config.format, f"{weights.type}{weights.num_bits}"
            _require("format", name, _FORMATS)
            _require(f"type and num_bits of {name}", number, _FORMATS[name])
            if weights.type == "float":
                _require(f"symmetric, for {number}", weights.symmetric, [True])
            _require(
                "actorder", weights.actorder, [None, False, True, "group", "dynamic", "weight", "static"]
            )
            yield Scheme(
                _FORMATS[name][number],
                weights.num_bits,
                _block_of_strategy(weights),
                zero_points=not weights.symmetric,
                reordered=weights.actorder in (True, "group", "dynamic"),
            )


def _block_of_strategy(weights: _WeightArguments) -> tuple[int, int]:
    strategy = weights.strategy or ("group" if weights.group_size else "tensor")
    _require("strategy", strategy, ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy == "block":
        return _block("block_structure", *weights.block_structure or (1, None))
    if strategy.endswith("group"):
        return _block("group_size", 1, weights.group_size)
    return 1 if strategy == "channel" else ALL, ALL


class _Fp8(Struct):
    weight_block_size: tuple[Size, Size] | None = (128, 128)
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"


def _fp8(config: _Fp8) -> Iterator[Scheme]:
    _require("fmt", config.fmt, ["e4m3"])
    _require("expert_dtype", config.expert_dtype, ["fp8"])
    if config.weight_block_size:
        yield Scheme("fp8", 8, _block("weight_block_size", *config.weight_block_size))
    yield Scheme("fp8", 8, (ALL, ALL))  # writers of one scale for a matrix may leave weight_block_size out


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"  # the newer name of version
    backend: str | None = None


def _awq(config: _Awq) -> Iterator[Scheme]:
    _require("bits", config.bits, [4])
    _require("version", (config.version or config.format).lower(), ["gemm"])
    if config.backend == "llm-awq":
        raise _UnsupportedError("backend: the layout of 'llm-awq' is not supported")
    yield Scheme("awq", 4, _block("group_size", 1, config.group_size), zero_points=config.zero_point)


class _GptqOverride(Struct):
    bits: int | None = None
    group_size: int | None = None
    desc_act: bool | None = None


class _Gptq(Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of checkpoint_format
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, _GptqOverride | bool] | None = None  # other values for some of the matrices


def _gptq(config: _Gptq) -> Iterator[Scheme]:
    layouts: dict[str, Layout] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    name = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format).lower()
    _require("checkpoint_format", name, layouts)
    _require("pack_dtype", config.pack_dtype, ["int32"])
    for override in (_GptqOverride(), *(config.dynamic or {}).values()):
        if isinstance(override, _GptqOverride):
            bits = override.bits or config.bits
            _require("bits", bits, [2, 3, 4, 8])
            block = _block("group_size", 1, override.group_size or config.group_size)
            reordered = config.desc_act if override.desc_act is None else override.desc_act
            yield Scheme(layouts[name], bits, block, zero_points=True, reordered=reordered)


def _mxfp4(_: _Method) -> Iterator[Scheme]:
    yield Scheme("mxfp4", 4, (1, 32))


class _ModelOpt(Struct):
    quant_algo: str | None = None
    group_size: int | None = None
    quantization: "_ModelOpt | None" = None  # its own file nests the fields


def _modelopt(config: _ModelOpt) -> Iterator[Scheme]:
    config = config.quantization or config
    _require("quant_algo", config.quant_algo, ["NVFP4", "W4A16_NVFP4", "FP8"])
    if config.quant_algo == "FP8":
        yield Scheme("fp8", 8, (ALL, ALL))
    else:
        yield Scheme("modelopt_nvfp4", 4, _block("group_size", 1, config.group_size or 16))


_METHODS: dict[str, tuple[type[Struct], Callable[[Any], Iterator[Scheme]]]] = {
    "compressed-tensors": (_CompressedTensors, _compressed_tensors),
    "fp8": (_Fp8, _fp8),
    "awq": (_Awq, _awq),
    "gptq": (_Gptq, _gptq),
    "mxfp4": (_Method, _mxfp4),
    "modelopt": (_ModelOpt, _modelopt),
}
