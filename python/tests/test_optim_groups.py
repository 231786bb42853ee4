"""The fused optimizers' groups: which settings they take, and that all step or none does."""

import warnings

import pytest
import torch
from support import FP64, OPTIMIZERS, leaf, python_calls, run_python

import bagjit
from bagjit.functional import embedding


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"eps": float("nan")},
        {"betas": (0.9, 1)},
        {"weight_decay": -1},
        {"decay": "l1"},
        {"clip": 0},
        {"max_grad_norm": -1},
        {"rounding": "up"},
        {"seed": -1},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} = "):
        bagjit.optim.Adam([leaf(torch.ones(1))], **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": -1}),
        ("SGD", {"dampening": 0.5, "momentum": 0.9, "nesterov": True}),
        ("Adagrad", {"lr_decay": -1}),
        ("RowwiseAdagrad", {"initial_accumulator_value": float("inf")}),
        ("FTRL", {"beta": -1}),
        ("FTRL", {"l1": float("nan")}),
        ("FTRL", {"decay": "decoupled", "weight_decay": 0.1}),
    ],
)
def test_bad_settings_of_one_rule_are_named(name, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} = "):
        getattr(bagjit.optim, name)([leaf(torch.ones(1))], **options)


def test_unknown_setting():
    with pytest.raises(TypeError, match="'momentum'"):
        bagjit.optim.Adam([leaf(torch.ones(1))], momentum=0.9)


@pytest.mark.parametrize("fault", ["fp64", "lr", "norm"])
def test_fault_in_a_later_group_changes_nothing(fault):
    good, bad = leaf(torch.ones(2, 2)), leaf(torch.ones(2, 2), FP64 if fault == "fp64" else None)
    optimizer = bagjit.optim.Adam([{"params": [good]}, {"params": [bad], "max_grad_norm": 1}])
    optimizer.param_groups[1]["lr"] = -1 if fault == "lr" else 1
    embedding(torch.tensor([0]), good).sum().backward()
    (embedding(torch.tensor([0]), bad) / (fault != "norm")).sum().backward()
    with pytest.raises((RuntimeError, ValueError), match=r"float64|lr = -1|not finite"):
        optimizer.step()
    assert (good == 1).all()
    assert not any(tensor.any() for state in optimizer.state.values() for tensor in state.values())


FOREIGN = {
    "momentum": 0.5,
    "nesterov": True,
    "amsgrad": True,
    "lr_decay": 0.1,
    "initial_accumulator_value": 0.1,
    "differentiable": True,
    "decoupled_weight_decay": True,
    "rule": "lamb",
}


@pytest.mark.parametrize("key", FOREIGN)
@pytest.mark.parametrize("way", ["constructor", "add_param_group", "load_state_dict", "edit"])
def test_setting_that_the_rule_lacks_is_refused_by_name(key, way):
    table, setting = leaf(torch.ones(2, 2)), {key: FOREIGN[key]}
    optimizer = bagjit.optim.Adam([table], weight_decay=0.1)
    embedding(torch.tensor([0]), table).sum().backward()
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= setting
    group = {"params": [leaf(torch.ones(1))], **setting}
    attempt = {
        "constructor": lambda: bagjit.optim.Adam([group], weight_decay=0.1),
        "add_param_group": lambda: optimizer.add_param_group(group),
        "load_state_dict": lambda: optimizer.load_state_dict(saved),
        "edit": lambda: optimizer.param_groups[0].update(setting) or optimizer.step(),
    }[way]
    with pytest.raises(ValueError, match=f"^{key} = |saved by 'lamb'"):
        attempt()
    assert (table == 1).all()
    assert len(optimizer.param_groups) == 1
    assert way == "edit" or optimizer.param_groups[0].get(key) != FOREIGN[key]


def test_keys_that_change_nothing_are_accepted():
    table = leaf(torch.ones(1, 1))
    idle = {"name": "items", "momentum": 0, "nesterov": False, "dampening": 0.5, "foreach": True}
    idle["l1"] = 9  # only FTRL reads it
    optimizer = bagjit.optim.SGD([{"params": [table], "decoupled_weight_decay": True, **idle}], 1)
    optimizer.load_state_dict(optimizer.state_dict())
    embedding(torch.tensor([0]), table).sum().backward()
    optimizer.step()
    assert (table.item(), optimizer.param_groups[0]["name"]) == (0, "items")


def two_groups(lookups=(1, 1)):
    tables = [leaf(torch.zeros(3, 2)) for _ in range(2)]
    optimizer = bagjit.optim.Adagrad([{"params": [t], "lr": 1 + n} for n, t in enumerate(tables)])
    for table, count in zip(tables, lookups, strict=True):
        embedding(torch.zeros(count, dtype=torch.int64), table).sum().backward()
    return tables, optimizer


@pytest.mark.parametrize("next_batch", [False, True])
def test_step_that_is_interrupted_at_its_end_is_not_taken_twice(next_batch, monkeypatch):
    def interrupt(tensors):
        raise KeyboardInterrupt

    tables, optimizer = two_groups()
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd.graph, "increment_version", interrupt)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    if next_batch:
        optimizer.zero_grad(set_to_none=False)
        embedding(torch.tensor([1]), tables[0]).sum().backward()
    optimizer.step()
    expected = [[-1, -1, 0], [-2, 0, 0]] if next_batch else [[-1, 0, 0], [-2, 0, 0]]
    assert [table[:, 0].tolist() for table in tables] == expected


@pytest.mark.parametrize("fault", ["size", "count", "overlap"])
def test_bad_state_in_a_later_group_changes_nothing(fault):
    tables, optimizer = two_groups()
    optimizer.state[tables[1]] = {
        "step": torch.tensor(-1 if fault == "count" else 1),
        "second_moment": {"size": torch.zeros(1), "overlap": tables[1].detach()}.get(
            fault, torch.zeros(3, 2)
        ),
    }
    with pytest.raises(RuntimeError, match=r"second_moment|steps"):
        optimizer.step()
    assert not tables[0].any()
    assert optimizer.state[tables[0]]["step"] == 0


@pytest.mark.parametrize("change", [{"rounding": "nearest"}, {"momentum": 0.5, "dampening": 0.5}])
def test_step_that_is_refused_neither_adds_nor_drops_state(change):
    table = leaf(torch.ones(3, 2), torch.bfloat16)
    optimizer = bagjit.optim.SGD([table], rounding="split")
    table.grad = torch.ones_like(table)
    optimizer.step()
    optimizer.param_groups[0].update(change)
    table.grad = torch.sparse_coo_tensor([[3]], torch.ones(1, 2, dtype=table.dtype), (3, 2))
    with pytest.raises(IndexError):
        optimizer.step()
    assert list(optimizer.state[table]) == ["step", "low_half"]


OUT_OF_MEMORY = """
import resource, torch, bagjit
torch.set_num_threads(1)
for rows, lookups in (2**23, 1), (1, 2**22):  # no room for the state, then for the sort
    tables = [torch.zeros(n, 2, requires_grad=True) for n in (1, rows)]
    optimizer = bagjit.optim.Adagrad([{"params": [t], "lr": 1 + n} for n, t in enumerate(tables)])
    optimizer.step()
    optimizer.state.clear()
    for table, count in zip(tables, (1, lookups)):
        indices = torch.zeros(1, count, dtype=torch.int32)
        bagjit.functional.embedding_bag(indices, table, mode="sum").sum().backward()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, limits[1]))
    try:
        optimizer.step()
    except (MemoryError, RuntimeError):
        print([table[0, 0].item() for table in tables])
    resource.setrlimit(resource.RLIMIT_AS, limits)
    optimizer.step()
    print([table[0, 0].item() for table in tables])
"""


def test_step_that_runs_out_of_memory_changes_nothing_and_can_be_retried():
    assert run_python("-c", OUT_OF_MEMORY).splitlines() == ["[0.0, 0.0]", "[-1.0, -2.0]"] * 2


NO_ROOM_FOR_DENSE_ROWS = """
import resource, torch, bagjit
torch.set_num_threads(1)
small, large = (torch.zeros(n, 1, requires_grad=True) for n in (1, 2**23))
groups = [{"params": [small]}, {"params": [large], "max_row_norm": 9}]
optimizer = bagjit.optim.SGD(groups, lr=1)
optimizer.step()
small.grad, large.grad = torch.ones_like(small), torch.ones_like(large)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, -1))
try:
    optimizer.step()
except (MemoryError, RuntimeError):
    print(small.item(), large[0].item())
"""


def test_no_room_for_a_later_groups_dense_rows_changes_nothing():
    assert run_python("-c", NO_ROOM_FOR_DENSE_ROWS).split() == ["0.0", "0.0"]


def test_bad_index_in_a_later_group_changes_nothing():
    tables, optimizer = two_groups(lookups=(5, 1))
    tables[1].grad = torch.sparse_coo_tensor([[3]], torch.ones(1, 2), (3, 2))
    with pytest.raises(IndexError):
        optimizer.step()
    assert not tables[0].any()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_runs_no_python_for_each_parameter(name):
    def calls(count):
        tables = [leaf(torch.zeros(3, 2)) for _ in range(count)]
        layers = [leaf(torch.zeros(shape)) for shape in [(), (3,), (2, 3, 4)] * count]
        optimizer = getattr(bagjit.optim, name)(tables + layers, max_grad_norm=1)
        outputs = [embedding(torch.tensor([1]), table) for table in tables]
        sum(tensor.sum() for tensor in outputs + layers).backward()
        return python_calls(optimizer.step)

    calls(1)
    assert calls(10) == calls(1)


def test_a_large_unconverted_table_is_warned_of_once():
    def train(module, input):
        optimizer = bagjit.optim.SGD(module.parameters())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
            for _ in range(2):
                module(input).sum().backward()
                optimizer.step()
        return [str(warning.message) for warning in caught]

    ids, weight = torch.tensor([[1]]), torch.zeros(2**18, 4)
    for cls, sparse in (torch.nn.Embedding, False), (torch.nn.EmbeddingBag, True):
        module = cls.from_pretrained(weight, freeze=False, sparse=sparse)
        (message,) = train(module, ids)
        assert f"{cls.__name__}(262144, 4" in message
        module.zero_grad()
        assert train(bagjit.convert(module), ids) == []
    assert train(torch.nn.Embedding(9, 4), ids) == []
    assert train(torch.nn.Linear(2**10, 2**10), torch.ones(2**10)) == []
