"""Run by .ci/shipping. Real jobs on tables: alone and as a Ray job, in files and on the S3 server."""

import json
import subprocess

import pandas as pd
import psutil
import pytest

from harness.servers import COMMAND, START_SECONDS, wait_for
from tests.shipping.nodes import three_nodes

ROWS, TRIED = 12, 4
TICKETS = pd.DataFrame({"id": [f"{n:03}" for n in range(ROWS)], "text": [f"Café,\n{n}" for n in range(ROWS)]})


def flags(model, **defaults):
    # Letters only, so that a CSV holds the replies exactly.
    defaults |= {"max_tokens": 20, "seed": 7, "structured_outputs": {"regex": "[a-zé]{200}"}}
    return [
        *("--template", "Label this ticket: {text}", "--request-defaults", json.dumps(defaults)),
        *("--model", str(model), "--threads", "1"),
    ]


def run_alone(*arguments):
    done = subprocess.run(
        [*COMMAND, "batch", *arguments], capture_output=True, text=True, timeout=START_SECONDS
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def labelled(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    TICKETS.to_csv(folder / "tickets.csv", index=False)
    run_alone(folder / "tickets.csv", folder / "labelled.parquet", *flags(tiny_model))
    return pd.read_parquet(folder / "labelled.parquet")


def test_a_csv_becomes_parquet_with_a_reply_for_each_row(labelled):
    pd.testing.assert_frame_equal(labelled[TICKETS.columns], TICKETS)
    assert labelled["reply"].nunique() == ROWS
    assert set(zip(labelled["seed"], labelled["completion_tokens"], strict=True)) == {(7, 20)}


def test_a_folder_in_a_bucket_becomes_a_csv_with_the_same_replies(store, tiny_model, labelled):
    store.pipe_file("bucket/folder/tickets/a.parquet", TICKETS[:5].to_parquet())
    store.pipe_file("bucket/folder/tickets/b.parquet", TICKETS[5:].to_parquet())
    run_alone("s3://bucket/folder/tickets/", "s3://bucket/folder/labelled.csv", *flags(tiny_model))
    with store.open("bucket/folder/labelled.csv") as file:
        pd.testing.assert_frame_equal(pd.read_csv(file, dtype=labelled.dtypes.to_dict()), labelled)


def test_a_ray_job_is_tried_on_some_rows_then_killed_and_then_finished(store, faults, tiny_model, labelled):
    def submit(job, *more):
        addresses = ["s3://bucket/table/tickets.csv", "s3://bucket/table/labelled.parquet"]
        nodes.submit(job, "sameseed", "batch", *addresses, *flags(tiny_model, cache_salt=held), *more)

    def finish(job, *more):
        faults.release(held)
        submit(job, *more)
        wait_for(lambda: nodes.job(job)["status"] not in ("PENDING", "RUNNING"), START_SECONDS)
        assert nodes.job(job)["status"] == "SUCCEEDED", nodes.log(job)

    def all_are_held():
        assert nodes.job("killed")["status"] in ("PENDING", "RUNNING"), nodes.log("killed")
        return len(faults.replicas(held)) == ROWS

    def table():
        with store.open("bucket/table/labelled.parquet") as file:
            return pd.read_parquet(file)

    held = faults.salt("held")
    store.pipe_file("bucket/table/tickets.csv", TICKETS.to_csv(index=False).encode())
    with three_nodes(faults.environment) as nodes:
        finish("trial", "--limit", TRIED)
        faults.hold_again(held)
        submit("killed", "--replicas", 2)
        wait_for(all_are_held, START_SECONDS)
        psutil.Process(int(nodes.job("killed")["driver_info"]["pid"])).kill()
        pd.testing.assert_frame_equal(table(), labelled[:TRIED])
        finish("last", "--replicas", 2)
        assert f"{TRIED} were kept from an earlier run" in nodes.log("last")
        assert nodes.applications() == {}
    pd.testing.assert_frame_equal(table(), labelled)
    assert len(store.find("bucket/table/labelled.parquet.results")) == 3  # with their origin and a receipt
