"""A dynamic table's rows change hands, and nothing of the old id reaches the new one."""

import copy
import sys

import pytest
import torch
from support import BF16, FP32, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection

KINDS = ["dense", "sparse", "recorded"]


def ids(*values):
    return torch.tensor(values)


def start_of(*values, width=4, **options):
    return DynamicEmbedding(len(values), width, seed=7, **options)(ids(*values)).detach()


def table_and_optimizer(kind, capacity=3, **options):
    table = DynamicEmbedding(capacity, 4, seed=7, sparse=kind == "sparse", **options)
    cls = bagjit.optim.SGD if kind == "recorded" else torch.optim.SGD
    return table, cls(table.parameters(), lr=0.5)


def step(optimizer, output):
    optimizer.zero_grad()
    output.sum().backward()
    optimizer.step()


def row_of(table, id):
    (row,) = table.id_map.find(ids(id)).tolist()
    assert row >= 0
    return table.weight.detach()[row : row + 1]


def checkpointed(function, reentrant):
    scale = torch.ones((), requires_grad=True)  # a reentrant region needs such an input
    return checkpoint(lambda s: function() * s, scale, use_reentrant=reentrant)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_call_without_gradients_evicts_nothing(mode, reentrant):
    table, optimizer = table_and_optimizer("dense")
    step(optimizer, table(ids(1, 2, 3)))
    before = table.weight.detach().clone()
    with mode():
        for batch in torch.arange(10, 30).view(4, 5):
            look_up = lambda batch=batch: table(batch)  # noqa: E731
            output = look_up() if reentrant is None else checkpointed(look_up, reentrant)
            assert not output.any()
    assert table.id_map.ids().tolist() == [1, 2, 3]
    assert_same(table.weight.detach(), before)


def test_ids_that_no_gradient_has_reached_make_room_first():
    table, optimizer = table_and_optimizer("dense")
    step(optimizer, table(ids(1)))
    with torch.no_grad():
        assert_same(table(ids(8, 9, 10)), torch.cat([start_of(8, 9), torch.zeros(1, 4)]))
    step(optimizer, table(ids(2, 3)))
    assert table.id_map.ids().tolist() == [1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "way", ["plain", "eval", "compiled", "copied", "compiled, copied", "checkpoint", "reentrant"]
)
def test_a_late_backward_misses_the_rows_new_id(kind, way):
    table, optimizer = table_and_optimizer(kind)
    first = table(ids(1))
    if way == "eval":
        table(ids(2))
        second = table.eval()(ids(2, 1))
        table.train()
    elif way == "compiled":
        second = torch.compile(table, backend="aot_eager")(ids(2, 1))
    elif way.endswith("copied"):
        model = table if way == "copied" else torch.compile(table, backend="aot_eager")
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            second = model(ids(2, 1))
    elif way == "plain":
        second = table(ids(2, 1))
    else:
        second = checkpointed(lambda: table(ids(2, 1)), way == "reentrant")
    step(optimizer, first)
    table(ids(3, 1, 4))
    step(optimizer, second)
    assert table.id_map.ids().tolist() == [1, 4, 3]
    assert_same(row_of(table, 4), start_of(4))
    assert_same(row_of(table, 1), start_of(1) - 0.5 - 0.5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("touch", [None, "scale", "memory"])
def test_an_accumulated_gradient_misses_the_rows_new_id(kind, touch):
    table, optimizer = table_and_optimizer(kind)
    table(ids(1, 2)).sum().backward()
    if touch == "scale":  # a record then keeps sums in place of its batch
        table.weight.grad.mul_(0.5)
        table(ids(1, 2)).sum().mul(0.5).backward()
    elif touch == "memory" and kind != "sparse":
        table.weight.grad.view(-1)
    with torch.no_grad():
        table.weight.clamp_(-9, 9)
    table(ids(3, 1, 4))[1].sum().backward()
    optimizer.step()
    assert_same(row_of(table, 4), start_of(4))
    torch.testing.assert_close(row_of(table, 1), start_of(1) - 1)


@pytest.mark.parametrize("cls", [torch.optim.SGD, bagjit.optim.SGD])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("is_computed", [False, True])
def test_an_eviction_spares_the_gradients_of_a_collections_other_tables(cls, mode, is_computed):
    tables = nn.EmbeddingBag(2, 4, mode="sum"), DynamicEmbeddingBag(1, 4, mode=mode, seed=7)
    model, before = EmbeddingBagCollection(tables), tables[0].weight.detach().clone()
    optimizer = cls(model.parameters(), lr=0.5)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        loss = model(torch.tensor([[0, 5]])).sum()
    if is_computed:
        loss.backward()
    tables[1].id_map.end_step()
    model(torch.tensor([[1, 6]]))
    if not is_computed:
        loss.backward()
    optimizer.step()
    assert_same(tables[0].weight.detach(), before - torch.tensor([[0.5], [0]]))
    assert_same(row_of(tables[1], 6), start_of(6))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_gradient_misses_the_ids_of_a_loaded_state(kind, is_computed, in_place):
    (table, optimizer), (other, _) = table_and_optimizer(kind), table_and_optimizer(kind)
    other(ids(1, 9))
    loss = table(ids(1, 2)).sum()
    if is_computed:
        loss.backward()
    if in_place:
        for key, tensor in table.state_dict().items():
            tensor.copy_(other.state_dict()[key])
    else:
        table.load_state_dict(other.state_dict())
    if not is_computed:
        loss.backward()
    optimizer.step()
    assert_same(row_of(table, 9), start_of(9))
    assert_same(row_of(table, 1), start_of(1) - 0.5)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing_repeats_each_call_with_its_own_rows(outer, inner, together):
    def gradient(wrap):
        table = DynamicEmbedding(4, 4, seed=7, admit_after=2)

        def first():
            return table(ids(5)).exp()

        def second():
            return 3 * table(ids(5)).exp()

        loss = wrap(lambda: first() + second()) if together else wrap(first) + wrap(second)
        loss.sum().backward(retain_graph=True)
        loss.sum().backward()
        return table.weight.grad

    def wrap(function):
        nested = function if inner is None else lambda: checkpointed(function, inner)
        return checkpointed(nested, outer)

    assert_same(gradient(wrap), gradient(lambda function: function()))


def test_a_call_in_backward_that_repeats_no_known_one_is_refused():
    table, scale = DynamicEmbedding(4, 2), torch.ones(1, requires_grad=True)
    scale.register_hook(torch.enable_grad()(lambda _: table(ids(5))[0, :1]))
    with pytest.raises(RuntimeError, match="which call this repeats"):
        scale.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clears_first", [False, True])
@pytest.mark.parametrize("batch", [200, 1000])
def test_training_goes_on_after_steps_that_a_scaler_skips(kind, clears_first, batch):
    table, optimizer = table_and_optimizer(kind, capacity=1000)
    scaler = torch.amp.GradScaler("cpu")
    for number in range(8):
        if clears_first:
            optimizer.zero_grad()
        loss = table(torch.arange(batch) + number * batch).sum()
        optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if number < 7 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(row_of(table, 7 * batch), start_of(7 * batch) - 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_step_gives_up_only_rows_that_no_gradient_needs(kind):
    table, _ = table_and_optimizer(kind)
    table(ids(1)).sum().backward()
    waiting = table(ids(2))
    table(ids(3))
    before = copy.deepcopy(table.state_dict())
    with pytest.raises(RuntimeError, match="4 distinct ids, 2 of them"):
        table(ids(4, 5))
    assert_same(table.state_dict(), before)
    table(ids(4))
    assert table.id_map.ids().tolist() == [1, 2, 4]
    del waiting


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        (lambda weight: nn.init.normal_(weight, std=1e-4), 0, 1e-4),
        (lambda weight: weight.data.normal_(std=1e-4), 0, 1e-4),
        (lambda weight: nn.init.uniform_(weight, 1, 2), 1.5, 12**-0.5),
        (lambda weight: nn.init.constant_(weight, 3), 3, 0),
        (lambda weight: weight.data.zero_(), 0, 0),
    ],
)
@pytest.mark.parametrize("resumes", [None, "before", "after"])
def test_new_ids_follow_an_initialization(init, mean, deviation, resumes):
    def resumed(table):
        fresh = DynamicEmbedding(500, 16)
        fresh.load_state_dict(table.state_dict())
        return fresh

    table = DynamicEmbedding(500, 16)
    table.state_dict()
    init(table.weight)
    given = table.weight.detach().clone()
    table = resumed(table) if resumes == "before" else table
    assert_same(table(torch.arange(500)).detach(), given)
    table.id_map.end_step()
    table = resumed(table) if resumes == "after" else table
    later = table(torch.arange(500, 1000)).detach()
    assert later.mean().item() == pytest.approx(mean, abs=deviation / 10)
    assert later.std().item() == pytest.approx(deviation, rel=0.1)
    table.reset_parameters()
    assert table(torch.arange(500)).std().item() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("steps", [0, 3])
def test_an_initialization_after_a_first_call_counts_too(steps):
    table = DynamicEmbedding(500, 16)
    table(ids(-1))
    for _ in range(steps):
        step(torch.optim.SGD(table.parameters(), lr=0.1), table(ids(-1)))
    nn.init.normal_(table.weight.data if steps else table.weight, std=1e-4)
    assert table(torch.arange(500)).std().item() == pytest.approx(1e-4, rel=0.1)


def test_memory_that_was_never_written_is_no_initialization():
    table = DynamicEmbedding(2, 4, seed=7, device="meta").to_empty(device="cpu")
    assert_same(table(ids(1, 2)).detach(), start_of(1, 2))


@pytest.mark.parametrize("admit_after", [1, 2])
def test_an_optimizer_of_master_weights_is_refused(admit_after):
    table = DynamicEmbedding(4, 4, dtype=BF16, init_std=0.01, admit_after=admit_after)
    master = nn.Parameter(table.weight.detach().float())
    optimizer = torch.optim.SGD([master], lr=0.1)

    def train():
        table(ids(1)).sum().backward()
        master.grad, table.weight.grad = table.weight.grad.float(), None
        optimizer.step()
        table.weight.detach().copy_(master)

    for _ in range(admit_after - 1):
        train()
    with pytest.raises(RuntimeError, match="holds a copy"):
        train()
    assert not master.any()


@pytest.mark.parametrize(("dtype", "change"), [(BF16, 0.05), (BF16, 0), (FP32, 0)])
@pytest.mark.parametrize("hides", [False, True])
def test_a_stale_copy_over_a_reused_row_is_refused(dtype, change, hides):
    table = DynamicEmbedding(2, 4, dtype=dtype, seed=7)
    table(ids(1, 2))
    table.id_map.end_step()
    master = table.weight.detach().to(FP32, copy=True)
    table(ids(3))
    (table.weight.data if hides else table.weight.detach()).copy_(master - change)
    for use in lambda: table.eval()(ids(3)), table.state_dict:
        with pytest.raises(RuntimeError, match="values of those that they evicted"):
            use()


@pytest.mark.parametrize("init_std", [0, 0.01, 1])
@pytest.mark.parametrize("width", [1, 4])
def test_updates_by_hand_are_not_taken_for_a_copy(init_std, width):
    table = DynamicEmbedding(2, width, dtype=BF16, init_std=init_std, seed=7)
    for id in range(100):
        table(ids(id)).sum().backward()
        with torch.no_grad():
            table.weight -= 0.125 * table.weight.grad
        table.weight.grad = None
    assert_same(row_of(table, 99), start_of(99, width=width, dtype=BF16, init_std=init_std) - 0.125)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": -1.0}, "max_norm = -1"),
        ({"max_norm": 1.0, "norm_type": 0}, "norm_type = 0"),
        ({}, "made in inference mode"),
    ],
)
def test_a_lookup_that_raises_has_admitted_nothing(options, message):
    with torch.inference_mode(not options):
        table = DynamicEmbedding(2, 4, **options)
    before = copy.deepcopy(table.state_dict())
    with pytest.raises((RuntimeError, ValueError), match=message):
        table(ids(5))
    assert_same(table.state_dict(), before)


@pytest.mark.parametrize("name", ["FTRL", "Adagrad", "RowwiseAdagrad"])
def test_a_reused_row_trains_as_a_first_one(name):
    def trained(*history):
        table = DynamicEmbedding(1, 4, seed=7)
        optimizer = getattr(bagjit.optim, name)(table.parameters(), lr=0.1)
        for id in history:
            step(optimizer, table(ids(id)).sin())
        return table.weight.detach()

    assert_same(trained(5, 5, 6, 6), trained(6, 6))


@pytest.mark.parametrize("offset", [0, 5])
def test_a_flat_buffer_of_master_weights_is_refused(offset):
    table = DynamicEmbedding(20, 12, dtype=BF16)
    parts = torch.randn(offset), table.weight.detach().float().flatten(), torch.zeros(offset)
    master, other = nn.Parameter(torch.cat(parts)), nn.Parameter(torch.zeros(300))
    table(ids(1))
    master.grad, other.grad = torch.ones_like(master), torch.ones_like(other)
    torch.optim.SGD([other], lr=0.1).step()
    with pytest.raises(RuntimeError, match="holds a copy"):
        torch.optim.SGD([master], lr=0.1).step()


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("constrain", [torch.sign, lambda weight: weight.clamp(-0.01, 0.01)])
def test_a_constraint_is_not_taken_for_a_copy(dtype, width, constrain):
    table = DynamicEmbedding(2, width, dtype=dtype, seed=7)
    for id in range(100):
        table(ids(id))
        table.weight.detach().copy_(constrain(table.weight.detach()))
    assert_same(row_of(table, 99), constrain(start_of(99, width=width, dtype=dtype)))


def test_a_constraint_is_not_taken_for_an_initialization():
    table, optimizer = table_and_optimizer("dense", capacity=20)
    step(optimizer, table(ids(1)))
    table.weight.detach().clamp_(min=0.01)
    assert_same(table(ids(2)).detach(), start_of(2))


@pytest.mark.parametrize("cls", [torch.optim.Adagrad, bagjit.optim.Adagrad])
def test_ctrl_c_after_an_admission_leaves_a_reused_row_fresh(cls):
    def trained(events):
        """The interruption comes at this call or return, counted from the admission."""
        table = DynamicEmbedding(1, 4, seed=7)
        nn.init.constant_(table.weight, 3)
        optimizer = cls(table.parameters(), lr=0.1)
        step(optimizer, table(ids(5)))
        header, left = table.state_dict()["id_map"][:10], events
        before = header.tolist()

        def interrupt(frame, event, argument):
            nonlocal left
            if event in ("call", "c_return") and header.tolist() != before:
                left -= 1
                if left == 0:
                    raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            table(ids(6))
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        step(optimizer, table(ids(6)))
        return table.weight.detach()

    expected = trained(0)
    for events in range(1, 40):
        assert_same(trained(events), expected)
