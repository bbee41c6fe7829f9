"""Turns each row of a table into a request."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from sameseed.core.errors import RequestError, SetupError
from sameseed.frontend.batch.lines import URL_BY_FIELD, Line, default_id
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.source import Requests
from sameseed.frontend.batch.tables.json_table import JsonTable
from sameseed.frontend.batch.tables.table import Row, Table
from sameseed.frontend.batch.tables.template import ESCAPE_ADVICE, Template
from sameseed.frontend.batch.tables.values import as_text, is_empty
from sameseed.frontend.body.wire import Json, excerpt
from sameseed.frontend.dialects.chat import Chat
from sameseed.frontend.dialects.completions import Completions

PROMPT_COLUMNS = ("messages", "prompt")
OTHER_ROUTE = re.compile(r"/generate$|/v1/(?!(chat/)?completions)")
REQUEST_FIELDS = {
    *Chat.aliases,
    *(name for each in (*Chat.body_types, *Completions.body_types) for name in each.__struct_fields__),
}


class Templates:
    """They are read before the table, because a CSV's header is found by the names in them."""

    def __init__(self, options: InputOptions) -> None:
        self.system = None if options.system is None else Template("--system", options.system)
        self.is_chat = options.prompt_template is None
        flag, given = ("--template", options.template)
        if not self.is_chat:
            flag, given = "--prompt-template", options.prompt_template
        self.main = None if given is None else Template(flag, given)
        if self.main and not self.main.names:
            raise SetupError(f"{flag} names no column, so all rows would be alike. Write one as in {{text}}.")
        self.all = [each for each in (self.system, self.main) if each]
        self.columns = [name for each in self.all for name in each.names]
        if not self.main:
            self.columns += PROMPT_COLUMNS


class RowRequests:
    """Raises `SetupError` if the table lacks a column that the job needs."""

    def __init__(self, table: Table, templates: Templates, options: InputOptions, defaults: Json) -> None:
        self.table, self._templates = table, templates
        self._placeholders = {
            name: table.require(name, each.flag, "" if name.isidentifier() else ESCAPE_ADVICE)
            for each in templates.all
            for name in each.names
        }
        self._fields = {} if templates.main else _request_columns(table)
        self._id = self._fields.pop("custom_id", None)
        if options.id_column is not None:
            self._id = table.require(options.id_column, "--id-column")
        self._model = None
        if options.model_column is not None:
            self._model = table.require(options.model_column, "--model-column")
        self.reply_schema = _json_schema_in(defaults)  # or else the first that `read` finds in a row
        recipe = [{each.flag: each.text for each in templates.all}, sorted(defaults.items())]
        self.recipe_sha256 = hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()

    def read(self) -> Requests:
        columns = {*self._placeholders.values(), *self._fields.values(), self._id, self._model}
        for number, row in enumerate(self.table.rows([each for each in columns if each is not None]), 1):
            line = Line(
                number, row.place, self._id_of(row, number), refusal=row.problem, unit=self.table.unit
            )
            try:
                if not line.refusal:
                    line.url, line.body = self._request(row.cells)
            except RequestError as error:
                line.refusal = error
            yield line, b"%a %b" % (line.custom_id, line.body)

    def _id_of(self, row: Row, number: int) -> str | int:
        value = None if self._id is None else row.cells.get(self._id)
        if is_empty(value):
            return default_id(number)
        return value if type(value) is int else as_text(value)

    def _request(self, cells: Mapping[int, Any]) -> tuple[str, bytes]:
        system, main = self._templates.system, self._templates.main
        texts = {name: as_text(cells[index]) for name, index in self._placeholders.items()}
        if main is None:
            body = _own_request({name: cells[index] for name, index in self._fields.items()})
            if self.reply_schema is None:
                self.reply_schema = _json_schema_in(body)
        elif all(is_empty(texts[name]) for name in main.names):
            raise RequestError(f"The row has nothing in {' or '.join(map(repr, dict.fromkeys(main.names)))}.")
        elif self._templates.is_chat:
            body = {"messages": [_message("user", main.fill(texts))]}
        else:
            body = {"prompt": main.fill(texts)}
        if system:
            messages = body.pop("messages", None) or [_message("user", body.pop("prompt"))]
            body["messages"] = [_message("system", system.fill(texts)), *messages]
        if self._model is not None and not is_empty(name := cells.get(self._model)):
            body["model"] = as_text(name).strip()
        url = URL_BY_FIELD["messages" if "messages" in body else "prompt"]
        return url, json.dumps(body, ensure_ascii=False, default=as_text).encode(errors="surrogatepass")


def _json_schema_in(request: Json) -> Json | None:
    """The schema of the reply that a request asks for. It is empty if any JSON object will do."""
    match request:
        case {"response_format": {"json_schema": {"schema": dict(schema)}}}:
            return schema
        case {"structured_outputs": {"json": dict(schema)}}:
            return schema
        case {"response_format": {"type": "json_object"}}:
            return {}
        case {"structured_outputs": {"json": str()} | {"json_object": True}}:
            return {}
    return None


def _request_columns(table: Table) -> dict[str, int]:
    """Without a template, the columns that make the request."""
    found = {name: index for name in PROMPT_COLUMNS if (index := table.find(name)) is not None}
    if isinstance(table, JsonTable):  # it may be a file of requests, whose lines keep their own settings
        own = {*REQUEST_FIELDS, "custom_id", "url", *(["body"] if table.has_objects_in("body") else [])}
        found |= {name: index for index, name in enumerate(table.schema.names) if name in own}
    if not found.keys() & {*PROMPT_COLUMNS, "body"}:
        raise table.lacks(
            "it has no column prompt or messages.", "Name one in a template, as in --template 'Label: {text}'"
        )
    return found


def _own_request(cells: Json) -> Json:
    """The request of a row that holds its own prompt or messages."""
    body = {name: value for name, value in cells.items() if value is not None}
    if OTHER_ROUTE.match(url := as_text(body.pop("url", None))):
        raise RequestError(f"A row is a chat or a completion, and cannot go to {excerpt(url)}.", "url")
    inner = body.pop("body", None)
    if isinstance(inner, dict) and not body.keys() & PROMPT_COLUMNS:  # an OpenAI batch line
        body = inner
    messages, prompt = body.pop("messages", None), body.pop("prompt", None)
    if body.get("n") not in (None, 1):
        raise RequestError("A row has room for one reply, so n must be 1.", "n")
    if not is_empty(messages):
        return body | {"messages": _as_messages(messages)}
    match prompt:
        case [dict(), *_]:  # as in the chat datasets of Hugging Face
            return body | {"messages": prompt}
        case [int(), *_]:
            return body | {"prompt": prompt}
        case list():
            raise RequestError("A row has room for one reply, so prompt must be one prompt.", "prompt")
    if is_empty(prompt):
        raise RequestError("The row has no prompt and no messages.")
    return body | {"prompt": as_text(prompt)}


def _as_messages(cell: Any) -> list[Any]:
    try:
        messages = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        messages = None
    if not (isinstance(messages, list) and messages):
        raise RequestError(
            "messages must be a JSON list of messages. For plain text, give --template.", "messages"
        )
    return messages


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}
