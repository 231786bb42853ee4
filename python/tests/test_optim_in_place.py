"""An optimizer's state is there from the start, for the tools that fill it in place."""

import copy
import resource
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import BF16, OPTIMIZERS, assert_same, leaf
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import bagjit

CASES = [(name, {}) for name in OPTIMIZERS] + [
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"rounding": "split", "initial_accumulator_value": 0.1, "lr_decay": 0.1}),
]


def build(name, options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(bagjit.nn.EmbeddingBag(20, 5), bagjit.nn.LayerNorm(5)).to(BF16)
    return model, getattr(bagjit.optim, name)(model.parameters(), lr=0.05, **options)


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        model(torch.randint(20, (8, 3))).backward(torch.randn(8, 5))
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"]


def through_checkpoint(source, target, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a process without torch.distributed
        dcp.save(source, checkpoint_id=path)
        dcp.load(target, checkpoint_id=path)
    return target


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_new_optimizer_is_filled_by_torchs_checkpoints(name, options, tmp_path):
    (model, optimizer), (new_model, new) = build(name, options), build(name, options)
    new_model.load_state_dict(train(model, optimizer, range(3))[0])
    new.load_state_dict(through_checkpoint(optimizer.state_dict(), new.state_dict(), tmp_path))
    assert_same(train(new_model, new, range(3, 5)), train(model, optimizer, range(3, 5)))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_asking_for_the_state_takes_no_step(name, options):
    plain, asked = build(name, options), build(name, options)
    set_optimizer_state_dict(*asked, get_optimizer_state_dict(*asked))
    assert_same(train(*asked, range(2)), train(*plain, range(2)))


def test_torchrecs_wrapper_loads_into_a_new_optimizer():
    keyed = pytest.importorskip("torchrec.optim.keyed")
    models = [build("Adam", {})[0] for _ in range(2)]
    old, new = (
        keyed.KeyedOptimizerWrapper(dict(model.named_parameters()), bagjit.optim.Adam)
        for model in models
    )
    models[1].load_state_dict(train(models[0], old, range(2))[0])
    new.load_state_dict(old.state_dict())
    assert_same(train(models[1], new, [2]), train(models[0], old, [2]))


def test_state_follows_what_changes_after_the_optimizer_is_made():
    frozen, resized = torch.zeros(3, 2), leaf(torch.zeros(3, 2))
    optimizer = bagjit.optim.SGD([frozen, resized], lr=1, momentum=0.5)
    assert list(optimizer.state_dict()["state"]) == [1]
    resized.data = torch.zeros(4, 2)
    resized.grad = torch.ones(4, 2)
    optimizer.step()
    assert (resized == -1).all()
    frozen.requires_grad_()
    assert optimizer.state_dict()["state"][0]["first_moment"].shape == (3, 2)


def test_parameters_may_be_replaced_or_left_out_before_the_first_step():
    replaced, dropped, new = (leaf(torch.zeros(n, 2)) for n in (1, 2, 3))
    optimizer = bagjit.optim.Adam([{"params": [replaced]}, {"params": [dropped]}])
    optimizer.param_groups[0]["params"] = [new]
    optimizer.param_groups.pop()
    (state,) = optimizer.state_dict()["state"].values()
    assert state["first_moment"].shape == new.shape


def test_a_parameter_may_leave_plain_sgd_after_a_step():
    kept, dropped = (leaf(torch.zeros(2, 2)) for _ in range(2))
    optimizer = bagjit.optim.SGD([kept, dropped], lr=1)
    (kept + dropped).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["params"].pop()
    assert list(optimizer.state_dict()["state"]) == [0]


def test_saving_does_not_dampen_a_momentum_that_was_just_turned_on():
    table = leaf(torch.zeros(1))
    optimizer = bagjit.optim.SGD([table], lr=1, dampening=0.5)
    table.grad = torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert table.item() == -2


@pytest.mark.parametrize("mode", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"])
def test_a_model_without_values_gets_no_state(mode):
    with mode:
        optimizer = bagjit.optim.Adam(bagjit.nn.EmbeddingBag(2**18, 4).parameters())
        assert optimizer.state_dict()["state"] == {}


def test_lazy_modules_and_inference_mode():
    layer = torch.nn.LazyLinear(2)
    table = leaf(torch.zeros(2**18, 1))
    with torch.inference_mode():
        optimizer = bagjit.optim.Adagrad([table, *layer.parameters()], lr=1)
    layer(bagjit.functional.embedding(torch.tensor([1]), table) + 1).sum().backward()
    optimizer.step()
    optimizer.state[table]["second_moment"].mul_(2)
    assert [int(state["step"]) for state in optimizer.state.values()] == [1, 1, 1]


def test_state_takes_no_memory_before_it_is_used():
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    bagjit.optim.Adam([leaf(torch.zeros(1))]).state_dict()  # imports much of PyTorch
    table, before = torch.empty(2**22, 16, requires_grad=True), resident_bytes()
    optimizer = bagjit.optim.Adam([table])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[table]["second_moment"].shape == table.shape
    assert resident_bytes() - before < table.nbytes / 8


@pytest.mark.parametrize("rows", [3, 2**18])
@pytest.mark.parametrize("cls", [bagjit.optim.Adagrad, bagjit.optim.RowwiseAdagrad])
def test_shared_memory(cls, rows):
    table = leaf(torch.zeros(rows, 2))
    optimizer = cls([table])
    optimizer.share_memory()
    optimizer.load_state_dict(optimizer.state_dict())
    bagjit.functional.embedding(torch.tensor([1]), table).sum().backward()
    optimizer.step()
    sums = optimizer.state[table]["second_moment"]
    assert sums.is_shared()
    assert (sums[1] == 1).all()


def shrunk(tensor):
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("where", ["saved", "own", "torchrec", "gradient", "norm", "parameter"])
def test_a_storage_that_has_shrunk_is_refused(where):
    model = torch.nn.ParameterList([torch.ones(2, 3, 4)])
    (table,) = model
    optimizer = bagjit.optim.Adagrad([table], max_grad_norm=1 if where == "norm" else None)
    table.grad, saved = torch.ones_like(table), copy.deepcopy(optimizer.state_dict())
    lost, transposed = shrunk(torch.ones(2, 3, 4)), torch.ones(2, 2, 4, 3)[1].mT
    transposed.untyped_storage().resize_(0)
    call = optimizer.step
    if where == "saved":
        saved["state"][0]["second_moment"] = lost
        call = lambda: optimizer.load_state_dict(saved)  # noqa: E731
    elif where == "own":
        optimizer.state[table]["second_moment"] = lost
        call = optimizer.torch_state_dict
    elif where == "torchrec":
        saved = {"state": {"0": {"sum": lost}}}
        call = lambda: bagjit.optim.load_torchrec_state(saved, model, optimizer)  # noqa: E731
    elif where == "parameter":
        table.data = transposed
    else:
        table.grad = lost if where == "norm" else transposed
    with pytest.raises(RuntimeError, match="has no values to read"):
        call()


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 2, 2)])
@pytest.mark.parametrize("limit", [None, 1])
def test_negated_and_zero_tensors_are_read_as_their_values(shape, limit):
    def trained(negative, zeros):
        table = leaf(torch.ones(shape))
        optimizer = bagjit.optim.Adam([table], lr=0.1, max_grad_norm=limit)
        state = {"step": 1, "first_moment": negative, "second_moment": zeros}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        for table.grad in negative, zeros:
            optimizer.step()
        return table.detach()

    negative = torch.complex(torch.ones(shape), torch.ones(shape)).conj().imag
    lazy = trained(negative, torch._efficientzerotensor(shape))
    assert_same(lazy, trained(-torch.ones(shape), torch.zeros(shape)))


@pytest.mark.parametrize(("setting", "value"), [("momentum", 0.9), ("rounding", "split")])
def test_an_array_with_no_tensor_to_fill_is_refused(setting, value, tmp_path):
    model, optimizer = build("SGD", {setting: value})
    train(model, optimizer, range(2))
    new = build("SGD", {})[1]
    filled = through_checkpoint(optimizer.state_dict(), new.state_dict(), tmp_path)
    with pytest.raises(ValueError, match=f"build it with {setting}={value!r}"):
        new.load_state_dict(filled)
    assert new.param_groups[0][setting] != value


def test_a_setting_may_be_turned_on_through_the_state_dict(tmp_path):
    (model, optimizer), new = build("SGD", {}), build("SGD", {})[1]
    train(model, optimizer, range(2))
    new.load_state_dict(through_checkpoint(optimizer.state_dict(), new.state_dict(), tmp_path))
    for each in optimizer, new:
        edited = each.state_dict()
        edited["param_groups"][0]["momentum"] = 0.9
        each.load_state_dict(edited)
        assert not each.state_dict()["state"][0]["first_moment"].any()
