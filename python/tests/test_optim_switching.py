"""A run moves between torch.optim and the fused optimizers."""

import copy

import pytest
import torch
from support import BF16, OPTIMIZERS, assert_same, leaf
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward

import bagjit

ROWS = 24
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.05}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.05, "initial_accumulator_value": 0.3, "weight_decay": 0.05}),
    ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.05, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "eps": 0.01}),
    ("SparseAdam", {"eps": 0.01}),
]


def build(name):
    """SparseAdam takes nothing but tables."""
    torch.manual_seed(0)
    table = nn.EmbeddingBag(ROWS, 7, sparse=name == "SparseAdam")
    return nn.Sequential(table, *([] if table.sparse else [nn.Linear(7, 7)]))


def groups_of(model):
    return [{"params": layer.parameters()} for layer in model]


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        torch.manual_seed(step)
        every_row = torch.cat([torch.randperm(ROWS), torch.randint(ROWS, (8,))]).view(8, 4)
        (model(every_row).tanh() - torch.randn(8, 7)).square().sum().div(8).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def assert_follows(model, reference, name):
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert (reference[0].weight - build(name)[0].weight).abs().mean() > 1e-3


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.parametrize("moves", [(10, 20), (0, 20), (0, 0)])
def test_a_run_that_moves_here_and_back_follows_one_that_stayed(name, options, moves):
    reference, model = build(name), build(name)
    theirs, ours = getattr(torch.optim, name), getattr(bagjit.optim, name)
    train(reference, theirs(groups_of(reference), lr=0.05, **options), range(30))

    first = theirs(groups_of(model), lr=0.05, **options)
    train(model, first, range(moves[0]))
    second = ours(groups_of(bagjit.convert(model)))  # every setting comes with the state
    second.load_state_dict(first.state_dict())
    train(model, second, range(*moves))
    third = theirs(groups_of(bagjit.revert(model)))
    third.load_state_dict(second.torch_state_dict())
    train(model, third, range(moves[1], 30))
    assert_follows(model, reference, name)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_one_cycle_goes_on_through_a_move(name, options):
    def scheduled(package, model):
        optimizer = getattr(package, name)(groups_of(model), **options)
        cycle = {"total_steps": 21, "cycle_momentum": name != "Adagrad"}
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, **cycle)

    reference, model = build(name), bagjit.convert(build(name))
    optimizer, scheduler = scheduled(torch.optim, reference)
    train(reference, optimizer, range(20), scheduler)

    ours, our_scheduler = scheduled(bagjit.optim, model)
    train(model, ours, range(10), our_scheduler)
    optimizer, scheduler = scheduled(torch.optim, bagjit.revert(model))
    optimizer.load_state_dict(ours.torch_state_dict())
    scheduler.load_state_dict(our_scheduler.state_dict())
    train(model, optimizer, range(10, 20), scheduler)
    assert_follows(model, reference, name)


@pytest.mark.parametrize(("name", "options"), CASES[1:])
@pytest.mark.parametrize("way", ["in_backward", "compiled"])
def test_follows_pytorch_in_backward_and_compiled(name, options, way):
    reference, model = build(name), bagjit.convert(build(name))
    settings, cls = {"lr": 0.05, **options}, getattr(bagjit.optim, name)
    train(reference, getattr(torch.optim, name)(reference.parameters(), **settings), range(5))
    if way == "in_backward":
        apply_in_backward(cls, model.parameters(), settings)
        train(model, None, range(5))
    else:
        torch.compiler.reset()
        optimizer = cls(model.parameters(), **settings)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, range(5))
    assert_follows(model, reference, name)


def test_momentum_that_is_turned_on_and_off_follows_pytorch():
    models = bagjit.convert(build("SGD")), build("SGD")
    for package, model in zip((bagjit.optim, torch.optim), models, strict=True):
        optimizer = package.SGD(model.parameters(), lr=0.1, dampening=0.5)
        for momentum in 0, 0.9, 0, 0.5:
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, range(3))
    assert_follows(*models, "SGD")


def test_adam_with_decoupled_decay_moves_both_ways():
    table = leaf(torch.ones(2, 2))
    ours, theirs = bagjit.optim.Adam([table]), torch.optim.Adam([table])
    ours.load_state_dict(torch.optim.AdamW([table], weight_decay=0.5).state_dict())
    theirs.load_state_dict(ours.torch_state_dict())
    assert ours.param_groups[0]["decay"] == "decoupled"
    assert theirs.param_groups[0]["decoupled_weight_decay"]


def test_moved_state_is_a_copy_and_our_own_settings_stay():
    table = leaf(torch.ones(3, 2), BF16)
    theirs = torch.optim.SGD([{"params": [table], "name": "items"}], lr=0.5, momentum=0.5)
    nn.functional.embedding(torch.tensor([1]), table, sparse=True).sum().backward()
    theirs.step()
    ours = bagjit.optim.SGD([table], rounding="split", seed=3)
    ours.load_state_dict(theirs.state_dict())
    given = ours.torch_state_dict()
    ours.step()
    assert table[:, 0].tolist() == [1, -0.25, 1]
    assert given["state"][0]["momentum_buffer"][:, 0].tolist() == [0, 1, 0]
    group = ours.param_groups[0]
    assert (group["name"], group["rounding"], group["seed"]) == ("items", "split", 3)


@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {name for name, _ in CASES}))
def test_a_rule_without_a_match_says_so(name):
    table = leaf(torch.ones(2, 2))
    ours = getattr(bagjit.optim, name)([table])
    with pytest.raises(ValueError, match=f"no class in torch.optim matches {name}"):
        ours.torch_state_dict()
    with pytest.raises(ValueError, match=f"no class in torch.optim matches {name}"):
        ours.load_state_dict(torch.optim.Adam([table]).state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"clip": 1}),
        ("Adam", {"max_grad_norm": 1}),
        ("SGD", {"max_row_norm": 1}),
        ("SGD", {"decay": "decoupled", "weight_decay": 0.1}),
        ("AdamW", {"decay": "l2"}),
        ("SparseAdam", {"weight_decay": 0.1}),
    ],
)
def test_a_setting_that_pytorch_lacks_is_refused_by_name(name, options):
    optimizer = getattr(bagjit.optim, name)([leaf(torch.ones(1))], **options)
    with pytest.raises(ValueError, match=f"^{next(iter(options))} = .*torch.optim.{name} has no"):
        optimizer.torch_state_dict()


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "message"),
    [
        ("Adam", "SparseAdam", {}, "be loaded by bagjit.optim.SparseAdam"),
        ("SparseAdam", "Adam", {}, "saved by torch.optim.Adam:"),
        ("Adagrad", "SGD", {}, "saved by torch.optim.SGD"),
        ("SGD", "RMSprop", {"momentum": 0.9}, "no match"),
        ("Adam", "NAdam", {}, "no match"),
        ("SparseAdam", "Adamax", {}, "no match"),
        ("Adam", "Adam", {"amsgrad": True}, "^amsgrad = True"),
    ],
)
def test_state_of_another_class_is_refused_and_changes_nothing(ours, theirs, options, message):
    model = bagjit.convert(build("SGD"))
    optimizer = getattr(bagjit.optim, ours)(model.parameters())
    train(model, optimizer, range(1))
    before = copy.deepcopy(optimizer.state_dict())
    other = getattr(torch.optim, theirs)(model.parameters(), **options)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
