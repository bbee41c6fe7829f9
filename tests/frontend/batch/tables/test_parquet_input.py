import datetime
import decimal
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sameseed.core.errors import SetupError
from tests.support.batches import Echo, results


def save(path, table):
    with fsspec.open(path, "wb") as file:
        pq.write_table(pa.table(table), file)


def test_every_type_and_the_index_come_back_from_pandas_as_they_were(job):
    frame = pd.DataFrame(
        {
            "text": ["a", "b"],
            "count": pd.array([2**62 + 1, None], "Int64"),
            "kind": pd.Categorical(["x", "y"], ["y", "x", "z"], ordered=True),
            "when": pd.to_datetime(["2024-01-02 03:04:05.000000006", None]).tz_localize("Europe/Oslo"),
            "tags": [["p"], []],
            "image": [b"\xff\0", None],
        },
        pd.Index(["007", "008"], name="ticket"),
    )
    frame.to_parquet("in.parquet")
    job("in.parquet", "out.parquet")
    found = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(found[frame.columns], pd.read_parquet("in.parquet"))
    assert list(found["reply"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (pa.array([2**62 + 1]), "4611686018427387905"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([float("nan")]), ""),
        (pa.array([None], pa.string()), ""),
        (pa.array([True]), "true"),
        (pa.array([decimal.Decimal("1.50")]), "1.50"),
        (pa.array([datetime.date(2024, 1, 2)]), "2024-01-02"),
        (pa.array([10**9], pa.timestamp("ns")), "1970-01-01 00:00:01"),
        (pa.array([1], pa.timestamp("ns", "UTC")), "1970-01-01 00:00:00.000000001Z"),
        (pa.array([90 * 10**9], pa.duration("ns")), "0:01:30"),
        (pa.array([{"tags": ["é"]}]), '{"tags":["é"]}'),
        (pa.array(["é".encode()]), "é"),
        (pa.array([b"\xff"]), "/w=="),
    ],
)
def test_a_value_has_one_text_in_a_prompt_and_in_a_csv(job, cell, text):
    save("part-0", {"text": ["a"], "cell": cell})
    job("part-0", "out.csv", template="{text}<{cell}>")
    found = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert (found["reply"][0], found["cell"][0]) == (f"a<{text}>", text)


@pytest.mark.parametrize("store", ["", "memory:/"])
def test_a_folder_is_one_table_with_the_columns_of_its_paths(job, tmp_path, store):
    folder = f"{store}{tmp_path}/in.parquet"
    required = pa.schema([("text", pa.string()), pa.field("stars", pa.int32(), nullable=False)])
    save(f"{folder}/shop=007/part-0.parquet", pa.table({"text": ["a", "b"], "stars": [1, 2]}, required))
    save(f"{folder}/shop=__HIVE_DEFAULT_PARTITION__/part-0.parquet", {"text": ["c"]})
    save(f"{folder}/shop=a%2Fb/part-0.parquet", {"stars": [2**40], "text": ["d"]})
    save(f"{folder}/_temporary/part-0.parquet", {"text": ["unfinished"]})
    job(f"{folder}/", "out.parquet", template="{shop}")
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["text"], found["stars"]) == (list("abcd"), [1, 2, None, 2**40])
    assert found["shop"] == found["reply"] == ["007", "007", None, "a/b"]
    assert found["error"][2] == "Row 3: The row has nothing in 'shop'."


def test_pandas_reads_the_output_of_a_folder_whose_files_differ(job):
    for shop, price in ((1, pd.array([1] * 100, "Int64")), (2, [0.5] * 100)):
        kinds = pd.Categorical(f"{shop} {number}" for number in range(100))
        frame = pd.DataFrame({"text": "a", "kind": kinds, "price": price, "shop": pd.array([shop] * 100)})
        frame.to_parquet("in", partition_cols=["shop"])
    job("in", "out.parquet")
    found = pd.read_parquet("out.parquet")
    assert list(found["kind"]) == [f"{shop} {number}" for shop in (1, 2) for number in range(100)]
    assert (list(found["price"][99:101]), list(found["shop"][99:101])) == ([1, 0.5], ["1", "2"])


def test_pandas_reads_the_output_if_the_inputs_columns_were_numbered(job):
    pd.DataFrame([["a", "b"]]).to_parquet("in.parquet")
    job("in.parquet", "out.parquet", template="{1}")
    assert list(pd.read_parquet("out.parquet").loc[0, ["0", "1", "reply"]]) == ["a", "b", "b"]


def test_sparks_timestamps_are_kept_and_its_list_of_columns_is_not(job):
    never, key = datetime.datetime.fromisoformat("9999-12-31"), b"org.apache.spark.sql.parquet.row.metadata"
    table = pa.table({"text": ["a"], "until": [never]}, metadata={key: "{}"})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    job("in.parquet", "out.parquet")
    assert pq.read_table("out.parquet")["until"].to_pylist() == [never]
    assert key not in pq.read_metadata("out.parquet").metadata


def test_a_folder_may_hold_links_as_the_hubs_cache_does(job):
    save("blob", {"text": ["a"]})
    Path("in").mkdir()
    Path("in/train.parquet").symlink_to("../blob")
    job("in", "out.jsonl", echo := Echo())
    assert echo.prompts == ["a"]


def test_whole_numbers_stay_numbers_as_ids(job):
    save("in.parquet", {"id": [5, None, 5], "text": list("abc")})
    job("in.parquet", "out.jsonl", id_column="ID")
    found = results("out.jsonl")
    assert list(found) == [5, "line-2", "line-3"]
    assert found["line-3"]["error"]["message"] == 'Row 3: An earlier row has custom_id "5".'


def test_what_is_not_one_parquet_table_is_refused_with_the_files_name(job):
    save("in/a.parquet", {"text": ["a"]})
    save("in/b.parquet", {"text": [1]})
    with pytest.raises(SetupError, match=r"b\.parquet does not match the files before it.* text"):
        job("in", "out.csv")
    Path("in/b.parquet").write_text("text\na\n")
    with pytest.raises(SetupError, match=r"b\.parquet cannot be read as Parquet"):
        job("in", "out.csv")
    with pytest.raises(SetupError, match="takes no --separator"):
        job("in/a.parquet", "out.csv", separator=";")
