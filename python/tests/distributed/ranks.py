"""Runs a function on several ranks, on loopback."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a server that has done the imports, which take seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "torch._dynamo", "bagjit.distributed"])
DEADLINE = 180


def _main(rank, count, folder, timeout, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), count, rank
    )
    try:
        if timeout is not None:
            dist.barrier()
            dist.set_timeout(datetime.timedelta(seconds=timeout))
        outcome = "returned", function(*args)
        dist.barrier()
    except BaseException:
        outcome = "raised", traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def outcomes(count, function, *args, timeout=None, frozen=()):
    """For each rank ("returned", value), ("raised", traceback) or ("died", exit code).

    The ranks in `frozen` are not waited for.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_main, args=(rank, count, folder, timeout, function, args))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        end = time.monotonic() + DEADLINE
        awaited = [process for rank, process in enumerate(processes) if rank not in frozen]
        for process in awaited:
            process.join(max(0, end - time.monotonic()))
        hung = any(process.is_alive() for process in awaited)
        for process in processes:
            process.kill()
            process.join()
        assert not hung, f"a rank was still running after {DEADLINE} s"
        files = [Path(folder, str(rank)) for rank in range(count)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else ("died", process.exitcode)
            for file, process in zip(files, processes, strict=True)
        ]


def run(count, function, *args):
    """What each rank returned."""
    results = outcomes(count, function, *args)
    failures = [
        f"rank {r} {how}: {what}" for r, (how, what) in enumerate(results) if how != "returned"
    ]
    assert not failures, "\n".join(failures)
    return [value for _, value in results]


def _call_each(calls):
    failures = []
    for function, args in calls.items():
        try:
            function(*args)
        except BaseException:
            failures.append(f"{function.__name__} failed: {traceback.format_exc()}")
        dist.barrier()
    assert not failures, "\n".join(failures)


def run_each(count, calls):
    """Calls each function with its arguments in one launch, and reports all that fail."""
    run(count, _call_each, calls)
