"""One schema for all files of a Parquet table, which stays readable once the replies' columns are added."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

# These describe columns one by one. Other metadata, such as Spark's, lists them all and would hide new ones.
KEPT_METADATA = (b"geo", b"huggingface")


def with_text_columns(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    return pa.schema([*schema, *(pa.field(name, pa.string()) for name in names if name not in schema.names)])


def merged(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """A column that one of them lacks is null there."""
    fields = pa.unify_schemas([first, second], promote_options="permissive")
    in_both = set(first.names) & set(second.names)
    return pa.schema(_widened(each if each.name in in_both else each.with_nullable(True)) for each in fields)


def with_metadata_of(first: pa.Schema, schema: pa.Schema) -> pa.Schema:
    """Give `schema` what is still true of the metadata in the table's first file."""
    metadata = {key: value for key, value in (first.metadata or {}).items() if key in KEPT_METADATA}
    if pandas := first.pandas_metadata:
        unchanged = {each.name for each in first if each.type == schema.field(each.name).type}
        metadata[b"pandas"] = json.dumps(_for_pandas(pandas, unchanged))
    return schema.with_metadata(metadata)


def _widened(field: pa.Field) -> pa.Field:
    """Several files together may have more categories than one file's index can count."""
    if not pa.types.is_dictionary(field.type):
        return field
    return field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))


def _for_pandas(metadata: dict[str, Any], unchanged: set[str]) -> dict[str, Any]:
    """pandas converts columns, and even their names, to the types noted here, and fails if it cannot."""
    columns = [
        each if each.get("field_name") in unchanged else each | {"numpy_type": "object"}
        for each in metadata.get("columns", [])
    ]
    return metadata | {"columns": columns, "column_indexes": []}
