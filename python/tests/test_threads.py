"""Threads that share a table lose no gradient, and do not wait for each other for ever."""

import subprocess
import sys
import threading

import pytest
import torch
from support import leaf

import bagjit
from bagjit.functional import embedding


def test_backward_in_several_threads_loses_nothing():
    table = leaf(torch.zeros(1, 1))
    _optimizer = bagjit.optim.SGD([table])

    def work():
        for _ in range(200):
            embedding(torch.tensor([0]), table).sum().backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.grad.item() == 800


@pytest.mark.filterwarnings("ignore:a table of shape")
@pytest.mark.parametrize("expects_dense", [False, True])
def test_a_record_survives_another_threads_dense_gradient(expects_dense):
    table, both_ready = leaf(torch.zeros(100_000, 16)), threading.Barrier(2)
    optimizer = bagjit.optim.SGD([table], lr=0)

    def losses():
        return embedding(torch.tensor([0]), table).sum(), table.sum()

    def work(loss):
        both_ready.wait()
        loss.backward()

    for _ in range(30):
        if expects_dense:
            sum(losses()).backward()
            optimizer.step()
        table.grad = None
        threads = [threading.Thread(target=work, args=[loss]) for loss in losses()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert table.grad.to_dense()[:2, 0].tolist() == [2, 1]
        table.grad = None


def test_a_waiting_record_arrives_when_another_thread_has_begun_backward():
    table, scale = leaf(torch.zeros(2, 1)), leaf(torch.ones(()))
    optimizer = bagjit.optim.SGD([table], lr=0)
    has_begun, may_end = threading.Event(), threading.Event()
    other, early = 2 * scale, 3 * scale
    thread = threading.Thread(target=other.backward)
    other.register_hook(lambda _: (has_begun.set(), may_end.wait(), None)[-1])
    early.register_hook(lambda _: (thread.start(), has_begun.wait(), None)[-1])
    (embedding(torch.tensor([0]), table).sum() + table.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    try:
        (table.sum() + early + embedding(torch.tensor([0]), table).sum()).backward()
    finally:
        may_end.set()
    thread.join()
    assert table.grad.tolist() == [[2], [1]]


def test_a_lookup_or_norm_does_not_deadlock_with_another_threads_use_of_its_weight():
    program = """if True:
        import threading, torch, bagjit
        tables = bagjit.convert(torch.nn.ModuleList(torch.nn.Embedding(9, 8) for _ in range(3)))
        norm, ids = bagjit.nn.LayerNorm(8), torch.tensor([1])
        look_up = lambda: [norm(table(ids)) for table in tables]
        penalize = lambda: [each.sum() for each in (*tables.parameters(), *norm.parameters())]
        for _ in range(500):
            threads = [threading.Thread(target=work) for work in (penalize, look_up) * 2]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=200).returncode == 0


def test_only_a_thread_that_may_run_costs_a_lookup_its_guard():
    program = """if True:
        import sys, threading, time, torch, bagjit
        table, ids, guarded = bagjit.nn.Embedding(9, 8), torch.tensor([1]), []
        idle, busy = threading.Event(), threading.Lock()
        busy.acquire()
        for work, top in (idle.wait, "wait"), (busy.acquire, "run"):
            (thread := threading.Thread(target=work, daemon=True)).start()
            while sys._current_frames()[thread.ident].f_code.co_name != top:
                time.sleep(0.01)
            called = set()
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
            table(ids)
            sys.setprofile(None)
            guarded.append("apply_safely" in called)
        assert guarded == [False, True], guarded
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=200).returncode == 0
