"""The columns that the results add to a table."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import IO, Any

import msgspec
import pyarrow as pa

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.results import ID_PREFIX
from sameseed.frontend.batch.tables.values import MAX_FIELDS, JsonColumn
from sameseed.frontend.body.wire import Json

# Each with a value of its type, which it then has even if every row fails.
COLUMNS = {
    "reply": "",
    "finish_reason": "",
    "seed": 0,
    "prompt_tokens": 0,
    "completion_tokens": 0,
    "error": "",
}
OPTIONAL_COLUMNS = ("reasoning", "tool_calls")
EXAMPLES = {"string": "", "integer": 0, "number": 0.0, "boolean": False}  # of JSON Schema's types

Cells = tuple[Json, Json]  # a result's own cells, and the fields of its JSON reply


class Replies:
    """Results come in any order, so their cells wait in `scratch`, and only their offsets in memory."""

    def __init__(self, results: Iterable[bytes], count: int, schema: Json | None, scratch: IO[bytes]) -> None:
        self._scratch, self._offsets = scratch, array("q", [-1]) * count
        self._own = {name: _column_like(example) for name, example in COLUMNS.items()}
        self._own |= {name: JsonColumn() for name in OPTIONAL_COLUMNS}
        self._fields = defaultdict(JsonColumn, _declared_fields(schema or {}))
        self._places = dict.fromkeys(
            self._fields, (0, 0)
        )  # each field's first row, and its place in that reply
        self.unparsed = 0  # replies that begin a JSON object and do not finish it
        for data in results:
            number, own = _read(data)
            if number <= count:
                self._keep(number, own, {} if schema is None else self._fields_of(own.get("reply")))
        if -1 in self._offsets:
            raise SetupError("some of its results are gone. Run the same command again")
        self._own = {name: column for name, column in self._own.items() if column.kinds}
        # So that the columns' order does not depend on which row finished first.
        self._field_names = sorted(self._fields, key=self._places.__getitem__)

    @property
    def fields(self) -> list[pa.Field]:
        own = [pa.field(name, column.arrow_type) for name, column in self._own.items()]
        return own + [pa.field(name, self._fields[name].arrow_type) for name in self._field_names]

    def arrays(self, start: int, count: int) -> list[pa.Array]:
        """The columns of `fields`, for `count` rows from the index `start`."""
        rows = [self._load(offset) for offset in self._offsets[start : start + count]]
        return [
            *(column.array([own.get(name) for own, _ in rows]) for name, column in self._own.items()),
            *(self._fields[name].array([each.get(name) for _, each in rows]) for name in self._field_names),
        ]

    def _fields_of(self, reply: str | None) -> Json:
        if not (reply and reply.lstrip().startswith("{")):
            return {}
        try:
            return msgspec.json.decode(reply, type=Json)
        except (msgspec.DecodeError, RecursionError):
            self.unparsed += 1
            return {}

    def _keep(self, number: int, own: Json, fields: Json) -> None:
        for name, value in own.items():
            self._own[name].add(value)
        for index, (name, value) in enumerate(fields.items()):
            if name in self._fields or len(self._fields) < MAX_FIELDS:  # the model may invent keys for ever
                self._fields[name].add(value)
                self._places[name] = min(self._places.get(name, (number, index)), (number, index))
        self._offsets[number - 1] = self._scratch.tell()
        self._scratch.write(msgspec.json.encode((own, fields)) + b"\n")

    def _load(self, offset: int) -> Cells:
        self._scratch.seek(offset)
        cells: Cells = msgspec.json.decode(self._scratch.readline())
        return cells


def _read(data: bytes) -> tuple[int, Json]:
    result = msgspec.json.decode(data)
    number = int(result["id"].removeprefix(ID_PREFIX))
    match result:
        case {"error": {"message": message}}:
            return number, {"error": message}
        case {"response": {"body": {"choices": [choice], "usage": usage}}}:
            message = choice.get("message", {})
            return number, {
                "reply": choice.get("text", message.get("content")),
                **{name: choice[name] for name in ("finish_reason", "seed")},
                **{name: usage[name] for name in ("prompt_tokens", "completion_tokens")},
                **{name: message.get(name) for name in OPTIONAL_COLUMNS},
            }
    raise SetupError(f"the result of row {number} has been edited. Remove it, and run the same command again")


def _declared_fields(schema: Json) -> dict[str, JsonColumn]:
    match schema:
        case {"properties": dict(properties)}:
            return {name: _column_like(_example_of(each)) for name, each in properties.items()}
    return {}


def _example_of(schema: Any) -> Any:
    match schema:
        case {"type": str(kind)}:
            return EXAMPLES.get(kind)
    return None


def _column_like(example: Any) -> JsonColumn:
    column = JsonColumn()
    column.add(example)
    return column
