"""Several ranks follow one process."""

import copy
import functools

import pytest
import ranks
import torch
import torch.distributed as dist
import workloads
from support import OPTIMIZERS
from workloads import MIXED, SHARDINGS, assert_same_bits, collection, compare_tables, shard

import bagjit

UNIT = 2.0**-24
STEPS = 50
close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def steps_beside_plain(sharding, dtype, make_optimizer, steps, feedback):
    """Yields after each forward. With feedback the gradient depends on the output."""
    # The plain output is fp32, so that its gradient can take the exact division by the world size.
    sharded = shard(collection(dtype), sharding)
    plain = collection(dtype, output_dtype=torch.float32)
    optimizers = [make_optimizer(each.parameters()) for each in (sharded, plain)]
    for step in range(steps):
        own, whole, samples = workloads.batches(step)
        output, expected = own.call(sharded), whole.call(plain)
        yield sharded, plain, optimizers, own, output.detach(), expected.detach()[samples]
        gradients = [
            (result.detach().to(dtype) * feedback - batch.target).to(dtype)
            for result, batch in ((output, own), (expected, whole))
        ]
        output.backward(gradients[0])
        expected.backward(gradients[1].float() / dist.get_world_size())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def table_wise_has_the_same_bits(dtype, make_optimizer, steps):
    for sharded, plain, optimizers, _, output, expected in steps_beside_plain(
        "table_wise", dtype, make_optimizer, steps + 1, feedback=True
    ):
        assert_same_bits(output, expected.to(dtype))
        compare_tables(sharded, plain, optimizers)


def row_wise_has_the_same_tables_and_bounded_sums(dtype, make_optimizer, steps):
    for sharded, plain, optimizers, own, output, expected in steps_beside_plain(
        "row_wise", dtype, make_optimizer, steps + 1, feedback=False
    ):
        compare_tables(sharded, plain, optimizers)
        magnitudes = copy.deepcopy(plain).requires_grad_(False)
        for table in magnitudes.parameters():
            table.abs_()
        size = own._replace(weights=[weights.abs() for weights in own.weights]).call(magnitudes)
        error = 2 * (6 + 1) * UNIT * size  # bags hold up to 6 lookups
        error[:, 27:32] = 0  # the maxima
        assert (output >= (expected - error).to(dtype)).all()
        assert (output <= (expected + error).to(dtype)).all()


def replicas_are_equal_and_near_plain(dtype, make_optimizer, steps):
    *_, (sharded, plain, optimizers, *_) = steps_beside_plain(
        "replicated", dtype, make_optimizer, steps + 1, feedback=False
    )
    for table in sharded.parameters():
        first = table.detach().clone()
        dist.broadcast(first, 0)
        assert_same_bits(table, first)

    def near(actual, expected):
        if actual.dtype != torch.bfloat16:
            return close(actual, expected)
        # A last bit of the fp32 sum can tip a rounding, but rarely.
        assert (actual != expected).float().mean() <= 0.02
        torch.testing.assert_close(actual, expected, rtol=0, atol=2**-5)

    compare_tables(sharded, plain, optimizers, near)


FOLLOWS = {
    "table_wise": table_wise_has_the_same_bits,
    "row_wise": row_wise_has_the_same_tables_and_bounded_sums,
    "replicated": replicas_are_equal_and_near_plain,
}


def follow_for_50_steps(sharding):
    FOLLOWS[sharding](torch.float32, functools.partial(bagjit.optim.Adagrad, lr=0.05), STEPS)
    FOLLOWS[sharding](torch.bfloat16, functools.partial(bagjit.optim.Adam, lr=0.01), STEPS)


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_ranks_follow_one_process(sharding, count):
    ranks.run(count, follow_for_50_steps, sharding)


def follow_every_optimizer(sharding):
    options = {"lr": 0.05, "clip": 0.2, "weight_decay": 0.01, "max_row_norm": 4.0, "seed": 7}
    for name in OPTIMIZERS:
        make_optimizer = functools.partial(getattr(bagjit.optim, name), **options)
        dtype = torch.float32 if sharding == "replicated" else torch.float16
        FOLLOWS[sharding](dtype, make_optimizer, 3)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_optimizer_with_clipping_and_decay(sharding):
    ranks.run(3, follow_every_optimizer, sharding)


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bags = collection(**options)
        self.top = torch.nn.Linear(84, 84)
        self.weight_scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        batch = batch._replace(weights=[own * self.weight_scale for own in batch.weights])
        return (self.top(batch.call(self.bags)).tanh() - batch.target).square().sum() / 50


def plain_loop(model, optimizer, losses):
    for loss in losses:
        loss().backward()
    optimizer.step()


def clipping_loop(model, optimizer, losses):
    for loss in losses:
        loss().backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
    optimizer.step()


def scaling_loop(model, optimizer, losses):
    scaler = torch.amp.GradScaler("cpu")
    for loss in losses:
        scaler.scale(loss()).backward()
    scaler.step(optimizer)


def train_with_dense_layers(sharding, make_optimizer, steps, loop=plain_loop, batches_a_step=1):
    """Returns the largest difference from one process whose loss is the mean of the ranks'."""
    plain, model = Model(), Model()
    model.bags = shard(model.bags, sharding)
    parallel = bagjit.distributed.data_parallel(model)
    optimizers = [make_optimizer(each.parameters()) for each in (parallel, plain)]
    count = dist.get_world_size()
    for step in range(1, steps + 1):
        batches = [workloads.batches(step + 100 * part) for part in range(batches_a_step)]
        loop(parallel, optimizers[0], [lambda b=own: parallel(b) for own, _, _ in batches])
        loop(plain, optimizers[1], [lambda b=whole: plain(b) / count for _, whole, _ in batches])
        parallel.zero_grad()
        plain.zero_grad()
    differences = []

    def compare(actual, expected):
        close(actual, expected)
        differences.extend((actual - expected).abs().flatten().tolist())

    compare_tables(model.bags, plain.bags, compare=compare)
    compare(model.top.weight, plain.top.weight)
    compare(model.weight_scale, plain.weight_scale)
    return max(differences)


# SGD, because the adaptive rules would hide a wrong scale of the gradients.
SGD = functools.partial(bagjit.optim.SGD, lr=0.1)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_with_data_parallel_dense_layers(count):
    for sharding in SHARDINGS:
        worst = max(ranks.run(count, train_with_dense_layers, sharding, SGD, STEPS))
        print(f"{count} ranks, {sharding}: within {worst:.1e} of one process")


def common_loops():
    train_with_dense_layers(MIXED, SGD, 3, batches_a_step=2)
    train_with_dense_layers(MIXED, SGD, 3, clipping_loop)
    train_with_dense_layers(MIXED, SGD, 3, scaling_loop)
    train_with_dense_layers(MIXED, functools.partial(SGD, max_grad_norm=0.05), 3)
    train_with_dense_layers(MIXED, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), 3)


def test_accumulation_clipping_scaling_and_pytorchs_optimizers():
    ranks.run(3, common_loops)


def loop_that_skips_a_bad_batch():
    plain, model = Model(), Model()
    model.bags = shard(model.bags, MIXED)
    parallel = bagjit.distributed.data_parallel(model)
    for step in 1, 3, 4:  # those at which rank 1 has samples
        own, whole, _ = workloads.batches(step)
        bad = own._replace(indices=[indices + 200 * dist.get_rank() for indices in own.indices])
        with pytest.raises(IndexError, match="rank 1: "):
            parallel(bad)
        parallel(own).backward()
        (plain(whole) / 2).backward()
        close(model.top.weight.grad, plain.top.weight.grad)


def test_data_parallel_goes_on_after_a_bad_batch():
    ranks.run(2, loop_that_skips_a_bad_batch)


def overflow_on_one_rank():
    sharded = shard(workloads.single(torch.nn.EmbeddingBag(8, 4, mode="sum")), "row_wise")
    before = sharded.tables[0].weight.detach().clone()
    optimizer, scaler = SGD(sharded.parameters()), torch.amp.GradScaler("cpu")
    output = sharded(torch.tensor([4 * dist.get_rank()]), torch.tensor([0, 1]))
    scaler.scale(output.sum() * (torch.inf if dist.get_rank() == 1 else 1)).backward()
    scaler.step(optimizer)
    assert_same_bits(sharded.tables[0].weight, before)


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    ranks.run(2, overflow_on_one_rank)


def gradients_are_within_the_bound():
    for sharding in SHARDINGS:
        plain, magnitudes = collection(), collection()
        sharded = shard(plain, sharding)
        own, whole, samples = workloads.batches(1)
        if sharding != "row_wise":
            assert_same_bits(own.call(sharded), whole.call(plain)[samples])
        own.call(sharded).backward(own.target)
        whole.call(plain).backward(whole.target / dist.get_world_size())
        positive = whole._replace(weights=[weights.abs() for weights in whole.weights])
        positive.call(magnitudes).backward(whole.target.abs() / dist.get_world_size())
        for number, table in enumerate(sharded.tables):
            expected = workloads.own_rows(plain.tables[number].weight.grad, table)
            if sharding != "replicated":
                assert_same_bits(table.weight.grad, expected)
                continue
            used = [
                i for i, t in zip(whole.indices, workloads.FEATURES, strict=True) if t == number
            ]
            hits = torch.cat(used).bincount(minlength=len(expected))[:, None]
            bound = 2 * (hits + 1) * UNIT * magnitudes.tables[number].weight.grad
            assert ((table.weight.grad - expected).abs() <= bound).all()


def test_dense_gradients():
    ranks.run(3, gradients_are_within_the_bound)
