"""A cell's value between Arrow, Python and text."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

EXACT_IN_A_FLOAT = 2**53
MAX_DEPTH, MAX_FIELDS = 8, 256  # of the JSON values that become Arrow's lists and structs

_encode = msgspec.json.Encoder(enc_hook=str).encode


def is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN too


def as_text(value: Any) -> str:
    match value:
        case str():
            return value
        case bool() | list() | dict():
            return _encode(value).decode()
        case bytes():  # old writers store text as binary
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    return "" if is_empty(value) else str(value)


def values_of(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # through text, or 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):  # Python has no nanoseconds
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[Z+-])", r"\1")
    elif (
        pa.types.is_duration(column.type) and column.type.unit == "ns"
    ):  # or pandas would write it, if installed
        column = column.cast(pa.duration("us"), safe=False)
    values: list[Any] = column.to_pylist()
    return values


class JsonColumn:
    """Finds an Arrow type that holds all of a column's JSON values exactly. Without one, they become text."""

    def __init__(self) -> None:
        self.kinds: set[type] = set()  # of the values that are not null
        self._lowest = self._highest = 0
        self._items: JsonColumn | None = None
        self._fields: defaultdict[str, JsonColumn] = defaultdict(JsonColumn)
        self._is_irregular = False

    def add(self, value: Any, depth: int = 0) -> None:
        if value is None or self._is_irregular:
            return
        self.kinds.add(type(value))
        if depth > MAX_DEPTH:
            self._is_irregular = True
        elif isinstance(value, int):
            self._lowest, self._highest = min(self._lowest, value), max(self._highest, value)
        elif isinstance(value, list):
            self._items = self._items or JsonColumn()
            for item in value:
                self._items.add(item, depth + 1)
        elif isinstance(value, dict):
            # A struct would add the keys that an object lacks, and Parquet has no empty one.
            if not 0 < len(value) <= MAX_FIELDS or (self._fields and self._fields.keys() != value.keys()):
                self._is_irregular = True
                return
            for name, item in value.items():
                self._fields[name].add(item, depth + 1)

    @property
    def arrow_type(self) -> pa.DataType:
        exact = self._exact_type()
        return pa.string() if exact is None else exact

    def array(self, values: Sequence[Any]) -> pa.Array:
        if (exact := self._exact_type()) is not None:
            return pa.array(values, exact)
        return pa.array([None if value is None else as_text(value) for value in values], pa.string())

    def _exact_type(self) -> pa.DataType | None:
        kinds, lowest, highest = self.kinds, self._lowest, self._highest
        if self._is_irregular:
            return None
        if kinds <= {str}:
            return pa.string()
        if kinds == {bool}:
            return pa.bool_()
        if kinds == {int} and lowest >= -(2**63) and highest < 2**63:
            return pa.int64()
        if kinds == {int} and lowest >= 0 and highest < 2**64:
            return pa.uint64()
        if kinds <= {int, float} and max(-lowest, highest) <= EXACT_IN_A_FLOAT:
            return pa.float64()
        if kinds == {list} and self._items and (item := self._items._exact_type()) is not None:
            return pa.list_(item)
        if kinds == {dict}:
            fields = {name: column._exact_type() for name, column in self._fields.items()}
            return None if any(each is None for each in fields.values()) else pa.struct(fields)
        return None
