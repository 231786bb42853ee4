"""Converted TorchRec models train as TorchRec's do, and go on from its checkpoints."""

import copy

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torchrec_cases import Model, batch, configs, converted, loss_of, simple, torchrec

import bagjit

LR = 0.1
RowWiseAdagrad = torchrec.optim.RowWiseAdagrad


def train(model, optimizer, seeds, **options):
    for seed in seeds:
        loss_of(model(batch(seed, **options))).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()


def assert_same_tables(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("form", ["pooled", "variable", "unpooled"])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("our_class", "their_class"),
    [
        (torch.optim.SGD, torch.optim.SGD),
        (RowWiseAdagrad, RowWiseAdagrad),
        (bagjit.optim.SGD, torch.optim.SGD),
        (bagjit.optim.RowwiseAdagrad, RowWiseAdagrad),
    ],
)
def test_training_follows_torchrec(our_class, their_class, in_backward, form):
    for seed in range(4):
        pooled = form != "unpooled"
        cls = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        theirs = cls(configs(seed, pooled, half=False))
        ours, optimizer = copy.deepcopy(theirs), None
        if in_backward:  # before converting, as in a model that is given to us
            apply_in_backward(our_class, ours.parameters(), {"lr": LR})
        else:
            optimizer = our_class(ours.parameters(), lr=LR)
        options = {"variable": form == "variable"}
        train(bagjit.convert(ours), optimizer, range(4), **options)
        train(theirs, their_class(theirs.parameters(), lr=LR), range(4), **options)
        assert_same_tables(ours, theirs)
        assert all(parameter.grad is None for parameter in ours.parameters())


def unsharded(cls):
    model = simple()
    return model, cls(model.parameters(), lr=LR, eps=1e-8)


def keyed(cls):
    model = simple()
    make = lambda parameters: cls(parameters, lr=LR, eps=1e-8)  # noqa: E731
    return model, torchrec.optim.KeyedOptimizerWrapper(dict(model.named_parameters()), make)


def fused(cls):
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    model = FusedEmbeddingBagCollection(simple().embedding_bag_configs(), cls, {"lr": LR})
    return model, model.fused_optimizer()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("build", [unsharded, keyed, fused])
@pytest.mark.parametrize(
    ("our_class", "their_class"),
    [(bagjit.optim.RowwiseAdagrad, RowWiseAdagrad), (bagjit.optim.Adagrad, torch.optim.Adagrad)],
)
def test_training_goes_on_from_torchrecs_state(our_class, their_class, build, in_backward):
    theirs, their_optimizer = build(their_class)
    train(theirs, their_optimizer, range(3))
    ours, optimizers = converted(simple()), []
    ours.load_state_dict(theirs.state_dict())
    if in_backward:
        apply_in_backward(our_class, ours.parameters(), {"lr": LR, "eps": 1e-8})
    else:
        optimizers = [our_class(ours.parameters(), lr=LR, eps=1e-8)]
    bagjit.optim.load_torchrec_state(their_optimizer.state_dict(), Model(ours), optimizers)
    train(theirs, their_optimizer, range(3, 6))
    train(ours, next(iter(optimizers), None), range(3, 6))
    assert_same_tables(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adagrad", {"initial_accumulator_value": 0.5}), ("SGD", {"momentum": 0.9, "dampening": 0.5})],
)
def test_an_initial_sum_or_a_momentum_carries_over(name, options):
    theirs = simple()
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), lr=LR, **options)
    train(theirs, their_optimizer, range(3))
    ours = converted(theirs)
    optimizer = getattr(bagjit.optim, name)(ours.parameters(), lr=LR, **options)
    bagjit.optim.load_torchrec_state(their_optimizer.state_dict(), ours, optimizer)
    for parameter in (*ours.parameters(), *theirs.parameters()):
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    their_optimizer.step()
    assert_same_tables(ours, theirs)


def test_adam_takes_its_two_moments_and_its_step():
    theirs, their_optimizer = keyed(torch.optim.Adam)
    train(theirs, their_optimizer, range(3))
    ours, saved = converted(theirs), their_optimizer.state_dict()
    optimizer = bagjit.optim.Adam(ours.parameters())
    bagjit.optim.load_torchrec_state(saved, ours, optimizer)
    own = optimizer.state[ours.embedding_bags["t1"].weight]
    other = saved["state"]["embedding_bags.t1.weight"]
    assert own["step"] == 3
    assert own["first_moment"].equal(other["exp_avg"])
    assert own["second_moment"].equal(other["exp_avg_sq"])
    del other["step"]
    with pytest.raises(ValueError, match=r"t1\.weight has no 'step'"):
        bagjit.optim.load_torchrec_state(saved, ours, optimizer)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, r"no optimizer state for embedding_bags\.t1\.weight"),
        (
            {"t1.weight": {"sum": torch.ones(30, 8)}},
            r"shape \[30, 8\]: RowwiseAdagrad needs \[30\]",
        ),
        ({"t1.weight": {}}, "RowwiseAdagrad keeps 1 moment"),
        ({"t2.weight": {"sum": torch.ones(30, 1)}}, r"t2\.weight, which names 0 parameters"),
        ({"weight": {"sum": torch.ones(30, 1)}}, "weight, which names 2 parameters"),
    ],
)
def test_state_that_does_not_fit_changes_nothing(entry, message):
    ours = converted(simple())
    optimizer = bagjit.optim.RowwiseAdagrad(ours.parameters())
    saved = {"state": {"t0.weight": {"t0.momentum1": torch.ones(23)}} | entry}
    with pytest.raises(ValueError, match=message):
        bagjit.optim.load_torchrec_state(saved, ours, optimizer)
    assert not any(state["second_moment"].any() for state in optimizer.state.values())


def test_state_needs_one_of_our_optimizers():
    ours, optimizer = unsharded(RowWiseAdagrad)
    with pytest.raises(TypeError, match=r"RowWiseAdagrad that is not from bagjit\.optim"):
        bagjit.optim.load_torchrec_state(optimizer.state_dict(), ours, optimizer)
    with pytest.raises(ValueError, match="applies none of ours in backward"):
        bagjit.optim.load_torchrec_state(optimizer.state_dict(), ours)
    fewer = bagjit.optim.RowwiseAdagrad(list(ours.parameters())[:1])
    with pytest.raises(ValueError, match="lists 2 parameters by position"):
        bagjit.optim.load_torchrec_state(optimizer.state_dict(), ours, fewer)
