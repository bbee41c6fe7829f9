"""Runs one function on every shard, in processes of this machine and without Ray."""

import gc
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed
from torch.multiprocessing.spawn import ProcessException, spawn

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.workers.kernel_choice import choose_device
from sameseed.workers.link import Link
from sameseed.workers.model.shard import Shard

Result = TypeVar("Result")


def run_on_shards(settings: Settings, work: Callable[[Shard], Result]) -> list[Result]:
    """`work` and its result must be picklable. If one shard fails, the others are stopped."""
    count = settings.tensor_parallel_size
    if count == 1:
        return [work(Shard())]
    device, gpus = choose_device(settings), torch.cuda.device_count()
    if device == "cuda" and gpus < count:
        raise SetupError(
            f"tensor_parallel_size is {count}, but each shard needs a GPU and this machine has {gpus}."
        )
    with tempfile.TemporaryDirectory(prefix="shards", dir="/tmp") as name:  # a socket's path must be short
        folder = Path(name)
        try:
            spawn(_run, (count, device, folder, work), count)
        except ProcessException as error:
            if refusal := next(folder.glob("refusal*"), None):
                raise SetupError(refusal.read_text()) from error
            raise
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(count)]


def _run(rank: int, count: int, device: str, folder: Path, work: Callable[[Shard], object]) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    try:
        result = work(Link(folder, rank, count, device).shard)
    except SetupError as error:
        (folder / f"refusal{rank}").write_text(str(error))
        raise
    (folder / f"result{rank}").write_bytes(pickle.dumps(result))
    gc.collect()  # NCCL would wait for ever for the graphs that hold its calls
    distributed.destroy_process_group()
