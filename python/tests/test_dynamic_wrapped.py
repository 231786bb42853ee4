"""Pruning and parametrizations hide no earlier copy of a dynamic table's weight."""

import copy
import functools

import pytest
import torch
from stale_tables import CAPACITY, STALE, full, read, step
from support import assert_same
from torch import nn
from torch.nn.utils import parametrizations, prune

import bagjit

WRAPPERS = {
    "prune": lambda table: prune.l1_unstructured(table, "weight", 0.1),
    "parametrize": parametrizations.weight_norm,
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_no_wrapper_of_the_weight_hides_a_snapshot(wrap):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    twin = copy.deepcopy(table).eval()
    WRAPPERS[wrap](twin)
    assert_same(twin(table.id_map.ids()).detach(), twin.weight.detach())
    table.weight.data.copy_(snapshot)
    with pytest.raises(RuntimeError, match=STALE):
        WRAPPERS[wrap](table.eval())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
def test_a_wrapped_weight_trains_and_loads_but_takes_no_snapshot(wrap, optim):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    WRAPPERS[wrap](table.eval())
    state, optimizer = copy.deepcopy(table.state_dict()), optim.SGD(table.parameters(), lr=1)
    quantize = functools.partial(bagjit.nn.QuantizedEmbedding.from_float, table)
    for _ in range(2):
        table(table.id_map.ids()).backward(torch.randn(CAPACITY, 8))
        quantize()
        optimizer.step()
    table.load_state_dict(state)
    assert_same(table.state_dict(), state)
    (original,) = (each for each in table.parameters() if each.shape == snapshot.shape)
    original.detach().copy_(snapshot)
    for use in lambda: table(torch.tensor([-1])), table.state_dict, quantize:
        with pytest.raises(RuntimeError, match=STALE):
            use()


@pytest.mark.parametrize("is_restored", [False, True])
def test_any_mask_may_be_applied_for_good(is_restored):
    table = full()
    snapshot = table.weight.detach().clone()
    step(table, [-1])
    expected = prune.random_unstructured(table.eval(), "weight", 0.5).weight.detach()
    prune.remove(table, "weight")
    if is_restored:
        table.weight.data.copy_(snapshot)
        with pytest.raises(RuntimeError, match=STALE):
            read(table)
    else:
        assert read(table).equal(expected)


def test_a_table_without_its_weight_may_be_copied():
    step(table := full(), [-1])
    del table.weight
    assert_same(copy.deepcopy(table).id_map.ids(), table.id_map.ids())
