"""What programs written for torch.optim and TorchRec hand to our optimizers."""

import copy

import pytest
import torch
from support import BF16, FP32, FP64, OPTIMIZERS, assert_same, leaf

import bagjit


def after_steps(make, steps=3):
    table = leaf(torch.linspace(-1, 1, 6).view(3, 2))
    optimizer = make([table])
    for step in range(steps):
        table.grad = torch.arange(6.0).view(3, 2) - step
        optimizer.step()
    return table.detach()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("SGD", (0.1, 0.5, 0, 0.25, True), {"fused": True}),
        ("SGD", (torch.tensor(0.1),), {"foreach": False, "differentiable": False}),
        ("Adagrad", (0.1, 0.5, 0.25, 2, 0.125), {"foreach": True}),
        ("Adam", (0.1, (0.5, 0.75), 0.125, 0.25, False), {"capturable": False, "fused": None}),
        ("Adam", (0.1,), {"weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("AdamW", (0.1, (0.5, 0.75), 0.125, 0.25), {"amsgrad": False, "fused": True}),
    ],
)
def test_pytorchs_arguments_mean_the_same(name, arguments, options):
    ours = after_steps(lambda p: getattr(bagjit.optim, name)(p, *arguments, **options))
    theirs = after_steps(lambda p: getattr(torch.optim, name)(p, *arguments, **options))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ways_of_computing_leave_no_trace(name):
    cls, parameters = getattr(bagjit.optim, name), [leaf(torch.ones(2))]
    assert cls(parameters, fused=True, foreach=False).defaults == cls(parameters).defaults


@pytest.mark.parametrize("name", ["amsgrad", "capturable", "differentiable"])
def test_what_we_lack_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name} = True"):
        bagjit.optim.AdamW([leaf(torch.ones(2))], **{name: True})


def test_contradicting_decays_are_refused():
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        bagjit.optim.Adam([leaf(torch.ones(2))], decay="l2", decoupled_weight_decay=True)


@pytest.mark.parametrize("package", [torch, bagjit])
def test_adams_state_leaves_adamws_decay_decoupled(package):
    def switched(package, source):
        def make(parameters):
            optimizer = package.optim.AdamW(parameters)
            optimizer.load_state_dict(
                source.optim.Adam(parameters, 0.1, weight_decay=1).state_dict()
            )
            return optimizer

        return after_steps(make)

    torch.testing.assert_close(switched(bagjit, package), switched(torch, torch))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [(BF16, FP32), (FP32, BF16), (FP32, FP64), (BF16, None)]
)
def test_a_gradient_may_have_a_type_of_its_own(dtype, grad_dtype, compiled):
    if not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this PyTorch has no grad_dtype")
    bag, bias = bagjit.nn.EmbeddingBag(3, 2, mode="sum", dtype=dtype), leaf(torch.zeros(2), dtype)
    torch.nn.init.zeros_(bag.weight)
    bag.weight.grad_dtype = bias.grad_dtype = grad_dtype
    optimizer = bagjit.optim.SGD([bag.weight, bias], lr=0.5)
    lookup = torch.compile(bag, backend="aot_eager") if compiled else bag
    for _ in range(2):
        (lookup(torch.tensor([[1, 1, 2]])) + bias).sum().backward()
    assert bag.weight.grad.dtype == (grad_dtype or dtype)
    torch.nn.utils.clip_grad_norm_([bag.weight], 100)
    optimizer.step()
    assert (bag.weight[:, 0].tolist(), bias.tolist()) == ([0, -2, -1], [-1, -1])


def two_tables(cls, **options):
    model = torch.nn.ParameterDict({name: torch.zeros(2, 4) for name in "ab"})
    return model, cls(model.parameters(), lr=0.01, initial_accumulator_value=0.25, **options)


@pytest.mark.parametrize("end", ["momentum1", "sum"])
def test_sums_that_started_at_zero_go_on_as_they_would_have(end):
    model, optimizer = two_tables(bagjit.optim.RowwiseAdagrad)
    bagjit.optim.load_torchrec_state(
        {"state": {"a": {end: torch.tensor([0, 3e-10])}}}, model, optimizer
    )
    for parameter in model.parameters():
        parameter.grad = torch.full((2, 4), 1e-5)
    optimizer.step()
    assert model["a"][:, 0].tolist() == pytest.approx([-0.01, -0.005], 1e-4)
    assert model["b"][:, 0].tolist() == pytest.approx([-2e-7, -2e-7], 1e-4)  # from its initial sum


def test_pytorchs_sums_that_did_not_start_at_their_groups_value():
    def make(cls):
        def make(parameters):
            # PyTorch starts every group at the constructor's value.
            theirs = torch.optim.Adagrad([{"params": parameters, "initial_accumulator_value": 1e9}])
            optimizer = cls(parameters)
            optimizer.load_state_dict(theirs.state_dict())
            return optimizer

        return make

    ours, theirs = (after_steps(make(package.optim.Adagrad)) for package in (bagjit, torch))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("prefix", ["", "sparse", "model.sparse"])
def test_state_of_torchrecs_wrappers(prefix):
    optim = pytest.importorskip("torchrec.optim")
    model = torch.nn.ModuleDict({"bag": torch.nn.EmbeddingBag(3, 2), "top": torch.nn.Linear(2, 1)})
    named = list(model.named_parameters())
    tables = optim.KeyedOptimizerWrapper(dict(named[:1]), optim.RowWiseAdagrad)
    dense = optim.KeyedOptimizerWrapper(dict(named[1:]), torch.optim.Adam)
    stages = [optim.WarmupStage(optim.WarmupPolicy.LINEAR, 5)]
    theirs = optim.CombinedOptimizer(
        [
            (prefix, optim.WarmupOptimizer(tables, stages)),
            ("dense", optim.WarmupOptimizer(dense, stages, param_name="place")),
        ]
    )
    model["top"](model["bag"](torch.tensor([[1, 2]]))).sum().backward()
    theirs.step()

    ours = bagjit.optim.RowwiseAdagrad([named[0][1]]), bagjit.optim.Adam(model["top"].parameters())
    bagjit.optim.load_torchrec_state(theirs.state_dict(), model, ours)
    (_, table), (_, weight), _ = named
    assert_same(ours[0].state[table]["second_moment"], tables.state[table]["sum"].flatten())
    assert_same(ours[1].state[weight]["first_moment"], dense.state[weight]["exp_avg"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"momentum_buffer": -torch.ones(2, 4)}}, "'momentum_buffer', which Adagrad"),
        ({key: {"sum": torch.ones(2, 4)} for key in ("x.a", "y.a")}, "two states for a"),
    ],
)
def test_state_that_means_something_else_is_refused(state, message):
    model, optimizer = two_tables(bagjit.optim.Adagrad)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        bagjit.optim.load_torchrec_state({"state": state}, model, optimizer)
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
