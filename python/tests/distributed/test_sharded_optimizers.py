"""Momentum, split tables and moves to torch.optim, on shards."""

import functools

import pickled
import pytest
import ranks
import torch
import workloads
from support import assert_same
from test_sharded_checkpoints import EXACT, train
from test_sharded_training import FOLLOWS
from workloads import SHARDINGS, collection, compare_tables, shard, single

import bagjit
from bagjit.distributed import load, plan, save

MOMENTUM = functools.partial(bagjit.optim.SGD, lr=0.05, momentum=0.9, dampening=0.2)
SPLIT = functools.partial(MOMENTUM, rounding="split")


def follow_one_process():
    adagrad = functools.partial(
        bagjit.optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5, maximize=True
    )
    for sharding in SHARDINGS:
        FOLLOWS[sharding](torch.float32, MOMENTUM, 3)
        FOLLOWS[sharding](torch.float32, adagrad, 3)
    for sharding in "table_wise", "row_wise":
        FOLLOWS[sharding](torch.bfloat16, SPLIT, 3)


def test_shards_follow_one_process():
    ranks.run(2, follow_one_process)


def save_split(path):
    model = shard(collection(torch.bfloat16), EXACT)
    optimizer = SPLIT(model.parameters())
    train(model, optimizer, range(3))
    save(path, model, optimizer)


def test_a_checkpoint_holds_momentum_and_low_halves(tmp_path):
    ranks.run(2, save_split, tmp_path)
    resumed, whole = collection(torch.bfloat16, seed=1), collection(torch.bfloat16)
    optimizers = bagjit.optim.SGD(resumed.parameters()), SPLIT(whole.parameters())
    load(tmp_path, resumed, optimizers[0])
    train(resumed, optimizers[0], range(3, 6))
    train(whole, optimizers[1], range(6))
    assert_same(resumed.state_dict(), whole.state_dict())
    assert_same(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def move_to_pytorch_and_back():
    """Adagrad leaves a row without a gradient as it is, so not every row need be looked up."""
    sharded, plain = shard(collection(), EXACT), collection()
    settings = {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5}
    moving, staying = (bagjit.optim.Adagrad(m.parameters(), **settings) for m in (sharded, plain))
    for step in range(6):
        if step in (2, 4):
            saved = moving.torch_state_dict() if step == 2 else moving.state_dict()
            moving = (torch.optim if step == 2 else bagjit.optim).Adagrad(sharded.parameters())
            moving.load_state_dict(saved)
        own, whole, _ = workloads.batches(step)
        own.call(sharded).backward(own.target * 2)
        whole.call(plain).backward(whole.target)
        for optimizer in moving, staying:
            optimizer.step()
            optimizer.zero_grad()
    compare_tables(sharded, plain, (moving, staying), torch.testing.assert_close)


def test_shards_move_to_pytorch_and_back():
    ranks.run(2, move_to_pytorch_and_back)


def test_shards_that_0_1_0_saved_resume_with_its_bits():
    optimizer, model = pickled.load("sharded")
    assert_same(pickled.step(optimizer, model), pickled.load("expected")["sharded"][1])


@pytest.mark.parametrize(
    ("optimizer", "bytes_each"),
    [(bagjit.optim.SGD, 2), (MOMENTUM, 6), (SPLIT, 8), (bagjit.optim.FTRL, 10)],
)
def test_a_plan_counts_the_state_that_settings_add(optimizer, bytes_each):
    bags = single(torch.nn.EmbeddingBag(100, 8, dtype=torch.bfloat16))
    assert plan(bags, 1, optimizer=optimizer).memory == (800 * bytes_each,)
