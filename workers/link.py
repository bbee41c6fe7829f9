"""What joins the processes of one engine's shards, which are all on one machine.

Every shard starts the same engine. Then the first one leads: it alone schedules, and it sends each plan to
the others, which follow. Tensors go through `torch.distributed`, and plans through Unix sockets.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

import torch
from torch import Tensor, distributed

from sameseed.workers.model.reloading import Reload
from sameseed.workers.model.shard import Shard
from sameseed.workers.running.runner import Runner
from sameseed.workers.steps import ForwardPlan, SamplerPlan

_all_gather = getattr(
    distributed, "all_gather_single", distributed.all_gather_into_tensor
)  # torch 2.13's name


class Link:
    def __init__(self, folder: Path, rank: int, count: int, device: str) -> None:
        """Waits for all shards. They meet in `folder`, which must be empty and closed to other users."""
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # or it polls the store, whose folder goes after this
        if device == "cpu":
            torch.set_num_threads(
                1
            )  # torch copies in each gather, and its idle threads would spin on our cores
        address = str(folder / "plans")
        listener = Listener(address, backlog=count) if rank == 0 else None
        backend, store = "nccl" if device == "cuda" else "gloo", (folder / "store").as_uri()
        distributed.init_process_group(backend, init_method=store, rank=rank, world_size=count)
        self.shard = Shard(rank, count, _gather)
        self.shard.wait_for_all(torch.device(device))  # the leader is listening once this returns
        self._peers: list[Connection] = (
            [listener.accept() for _ in range(1, count)] if listener else [Client(address)]
        )
        if listener:
            listener.close()

    @property
    def senders(self) -> list[Callable[[object], None]]:
        """The leader's, one for each follower."""
        return [follower.send for follower in self._peers]

    def follow(self, runner: Runner) -> None:
        """Run the leader's plans until it is gone."""
        for plan in self._plans():
            if isinstance(plan, ForwardPlan):
                runner.forward(plan)
            elif isinstance(plan, SamplerPlan):
                runner.sample(plan)
            else:
                runner.reload(plan)

    def _plans(self) -> Iterator[ForwardPlan | SamplerPlan | Reload]:
        with suppress(EOFError, ConnectionError):
            while True:
                yield self._peers[0].recv()


def _gather(own: Tensor) -> Tensor:
    everyones = own.new_empty(distributed.get_world_size(), *own.shape)
    _all_gather(everyones.view(-1), own.contiguous().view(-1))
    return everyones
