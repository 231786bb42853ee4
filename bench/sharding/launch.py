"""Starts ranks on this machine, one thread each, on loopback."""

import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist


def _enter(rank: int, ranks: int, folder: str, function: Callable[..., None], args: tuple) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(ranks: int, function: Callable[..., None], *args: object) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_enter, (ranks, folder, function, args), ranks)


def gather(value: object) -> list:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
