"""A sparse gradient goes straight to `.grad` only where autograd would have done the same."""

import sys
import threading

import pytest
import torch
from support import BF16, assert_same, python_calls
from torch import nn
from torch.autograd.graph import get_gradient_edge

import bagjit

IDS = torch.tensor([4, 1, 4])
COUNTS = [[0], [1], [0], [0], [2]]


def new_table(width=1, dtype=None, steps=3):
    """It shares a node with a sibling, and after three steps its gradient goes straight."""
    torch.manual_seed(0)
    pair = nn.ModuleList(nn.Embedding(5, width, sparse=True, dtype=dtype) for _ in range(2))
    table, sibling = bagjit.convert(pair)
    vars(table)["sibling"] = sibling
    for _ in range(steps):
        (table(IDS) + sibling(IDS)).sum().backward()
        pair.zero_grad()
    return table


def test_it_stays_coalesced_and_accumulates():
    table = new_table()
    loss = table(IDS).sum()
    loss.backward(retain_graph=True)
    assert table.weight.grad.is_coalesced()
    assert table.weight.grad.values().tolist() == [[1], [2]]
    loss.backward()
    assert table.weight.grad.coalesce().values().tolist() == [[2], [4]]


def test_backward_runs_no_python_for_each_table():
    def calls(count):
        tables = nn.ModuleList(nn.Embedding(5, 2, sparse=True) for _ in range(count))
        bagjit.convert(tables)
        for _ in range(5):
            tables.zero_grad()
            found = python_calls(sum(table(IDS).sum() for table in tables).backward)
        assert all(weight.grad.is_coalesced() for weight in tables.parameters())
        return found

    assert calls(20) == calls(2)


HOOKS = {
    "tensor": lambda weight, node, see: weight.register_hook(see),
    "late": lambda weight, node, see: weight.register_post_accumulate_grad_hook(
        lambda weight: see(weight.grad)
    ),
    "before": lambda weight, node, see: node.register_prehook(lambda grads: see(grads[0])),
    "after": lambda weight, node, see: node.register_hook(lambda _, grads: see(grads[0])),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_comes_late_gets_every_gradient(hook):
    table, seen = new_table(), []
    node, loss = get_gradient_edge(table.weight).node, table(IDS).sum()
    HOOKS[hook](table.weight, node, lambda gradient: seen.append(gradient.to_dense().tolist()))
    for _ in range(4):
        loss.backward(retain_graph=True)
        table.zero_grad()
    assert seen == [COUNTS] * 4


def test_grad_is_left_alone_where_autograd_leaves_it():
    table, other = new_table(), torch.ones((), requires_grad=True)
    (gradient,) = torch.autograd.grad(table(IDS).sum(), table.weight)
    assert gradient.to_dense().tolist() == COUNTS
    (table(IDS).sum() * other).backward(inputs=[other])
    loss = table(IDS).sum()
    table.requires_grad_(False)
    loss.backward()
    assert table.weight.grad is None


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this PyTorch has none")
def test_it_takes_the_tables_type_of_gradient():
    table = new_table()
    table.weight.grad_dtype = torch.float64
    table(IDS).sum().backward()
    assert table.weight.grad.dtype == torch.float64
    assert table.weight.grad.to_dense().tolist() == COUNTS


@pytest.mark.parametrize("is_penalized", [False, True])
def test_several_terms_have_the_same_bits_whatever_steps_came_before(is_penalized):
    def gradient(steps):
        table = new_table(64, BF16, steps)
        loss = sum((table(IDS) * factor).sum() for factor in torch.randn(4, 64, dtype=BF16))
        (loss + (table.weight * table.weight).sum() if is_penalized else loss).backward()
        return table.weight.grad.to_dense()

    assert_same(gradient(0), gradient(3))


def test_a_parameter_that_is_swapped_in_brings_its_hook():
    other = nn.Parameter(torch.ones(5, 1))
    other.register_hook(lambda gradient: 2 * gradient)
    table = new_table()
    torch.utils.swap_tensors(table.weight, other)
    table(IDS).sum().backward()
    assert (table.weight.grad.to_dense() / 2).tolist() == COUNTS


def test_no_gradient_is_lost_to_another_threads_backward():
    tables = bagjit.convert(nn.ModuleList(nn.Embedding(5, 1, sparse=True) for _ in range(30)))
    start, interval = threading.Barrier(2), sys.getswitchinterval()

    def backward(loss):
        start.wait()
        loss.backward()

    sys.setswitchinterval(1e-5)
    try:
        for step in range(300):
            tables.zero_grad()
            ours = sum(table(IDS).sum() for table in tables)
            if step < 4:
                ours.backward()
                continue
            plain = [nn.functional.embedding(IDS, w, sparse=True) for w in tables.parameters()]
            other = threading.Thread(target=backward, args=(torch.cat(plain).sum(),))
            other.start()
            backward(ours)
            other.join()
            assert [float(w.grad.to_dense().sum()) for w in tables.parameters()] == [6] * 30
    finally:
        sys.setswitchinterval(interval)
