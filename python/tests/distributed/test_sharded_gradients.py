"""With torch.optim too, all ranks find one norm, and agree on which steps to skip."""

import copy
import functools
import math
import pickle

import pytest
import ranks
import torch
import torch.distributed as dist
import workloads
from test_sharded_training import clipping_loop, scaling_loop, train_with_dense_layers
from torch.nn.utils import clip_grad_norm_
from workloads import MIXED, SHARDINGS, collection, own_rows, shard, single

import bagjit

close = torch.testing.assert_close


def with_gradients(sharding, **options):
    plain = collection(**options)
    sharded = shard(plain, sharding)
    for step in 1, 2:
        own, whole, _ = workloads.batches(step)
        (own.call(sharded) * own.target).sum().backward()
        ((whole.call(plain) * whole.target).sum() / dist.get_world_size()).backward()
    return sharded, plain


def clip_by_one_norm():
    for sharding in SHARDINGS:
        for order, foreach in (2, None), (2, True), (1, False), (math.inf, None):
            sharded, plain = with_gradients(sharding)
            clip = functools.partial(clip_grad_norm_, norm_type=order, foreach=foreach)
            close(clip(sharded.parameters(), 0.5), clip(plain.parameters(), 0.5))
            for ours, theirs in zip(sharded.tables, plain.tables, strict=True):
                close(ours.weight.grad, own_rows(theirs.weight.grad, ours))


def take_norms_by_hand():
    sharded, plain = with_gradients(MIXED, dtype=torch.float64)
    for norm in (
        torch.norm,
        torch.linalg.norm,
        lambda grad: grad.data.norm(2),
        lambda grad: grad.detach().norm(p=3, dim=(0, 1), keepdim=True),
    ):
        for ours, theirs in zip(sharded.tables, plain.tables, strict=True):
            close(norm(ours.weight.grad), norm(theirs.weight.grad))
    grad = sharded.tables[0].weight.grad
    close(grad.norm(dim=1), own_rows(plain.tables[0].weight.grad.norm(dim=1), sharded.tables[0]))
    for derived in grad * 1, grad.clone(), copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)):
        assert type(derived) is torch.Tensor
        assert torch.equal(derived, grad)
    assert sharded.float().tables[0].weight.grad.dtype == torch.float32


def find_a_nan_on_one_rank():
    for poisoned in range(dist.get_world_size()):
        sharded, _ = with_gradients("row_wise")
        if dist.get_rank() == poisoned:
            sharded.tables[0].weight.grad[0, 0] = math.nan
        assert clip_grad_norm_(sharded.parameters(), 1, math.inf).isnan()


def skip_a_step_together():
    for sharding in "row_wise", "table_wise":
        for make_optimizer, sparse in (
            (torch.optim.SGD, False),
            (torch.optim.SparseAdam, True),
            (functools.partial(torch.optim.Adam, fused=True), False),
        ):
            sharded = shard(single(torch.nn.EmbeddingBag(8, 4, sparse=sparse)), sharding)
            weight, scaler = sharded.tables[0].weight, torch.amp.GradScaler("cpu", init_scale=4)
            optimizer, before = make_optimizer([weight]), weight.detach().clone()
            for factor in math.inf, 1:
                assert torch.equal(weight, before)
                optimizer.zero_grad()
                output = sharded(torch.tensor([4 * dist.get_rank()]), torch.tensor([0, 1]))
                scaler.scale(output.sum() * (factor if dist.get_rank() else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
                assert scaler.get_scale() == 2
            assert len(weight) == 0 or not torch.equal(weight, before)


def train_as_one_process():
    momentum = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    train_with_dense_layers(MIXED, momentum, 3, clipping_loop, batches_a_step=2)
    train_with_dense_layers(MIXED, momentum, 3, scaling_loop)


def clip_and_step_in_compiled_code():
    models = with_gradients(MIXED)
    for model in models:
        optimizer = torch.optim.Adam(model.parameters(), eps=1)

        def step(model=model, optimizer=optimizer):
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        torch.compile(step, backend="eager")()
    workloads.compare_tables(*models, compare=close)


def count_each_row_once_in_a_fused_optimizer_that_came_late():
    models = with_gradients(MIXED)
    for model in models:
        bagjit.optim.SGD(model.parameters(), lr=1, max_grad_norm=0.5).step()
    workloads.compare_tables(*models, compare=close)


def refuse_statistics_of_columns():
    sharded, _ = with_gradients("row_wise")
    with pytest.raises(NotImplementedError, match="shard the table table-wise"):
        sharded.tables[0].weight.grad.norm(dim=0)


def step_as_one_process_or_change_nothing():
    for cls, refused in (
        (torch.optim.Adafactor, ["row_wise"]),
        (torch.optim.Muon, ["row_wise"]),
        (functools.partial(torch.optim.LBFGS, max_iter=1), ["row_wise", "table_wise"]),
    ):
        for sharding in SHARDINGS:
            models = with_gradients(["replicated", sharding, sharding, sharding])
            ours, theirs = (cls(model.parameters()) for model in models)
            if sharding in refused:
                with pytest.raises(NotImplementedError, match="only one rank's rows of a table"):
                    ours.step(lambda: 0.0)
                assert not ours.state
            else:
                ours.step(lambda: 0.0)
                theirs.step(lambda: 0.0)
                close(*(clip_grad_norm_(model.parameters(), 1) for model in models))
            workloads.compare_tables(*models, compare=functools.partial(close, atol=1e-4, rtol=0))


def refuse_to_unscale_what_was_clamped():
    for sharding, mode in ("replicated", "sum"), ("row_wise", "mean"):
        sharded = shard(single(torch.nn.EmbeddingBag(8, 4, mode=mode)), sharding)
        optimizer = bagjit.optim.SGD(sharded.parameters(), lr=1, clip=2)
        scaler, before = torch.amp.GradScaler("cpu"), sharded.tables[0].weight.detach().clone()
        scaler.scale(sharded(torch.tensor([0, 7]), torch.tensor([0, 2])).sum()).backward()
        with pytest.raises(RuntimeError, match="clip = 2 has already been applied"):
            scaler.step(optimizer)
        assert torch.equal(sharded.tables[0].weight, before)


CHECKS = (
    clip_by_one_norm,
    take_norms_by_hand,
    find_a_nan_on_one_rank,
    skip_a_step_together,
    train_as_one_process,
    clip_and_step_in_compiled_code,
    count_each_row_once_in_a_fused_optimizer_that_came_late,
    refuse_statistics_of_columns,
    step_as_one_process_or_change_nothing,
    refuse_to_unscale_what_was_clamped,
)


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check):
    ranks.run(2, check)


def test_an_output_that_gets_no_gradient_still_takes_part_in_backward():
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, output: output.sum())
        backward = staticmethod(lambda ctx, grad: None)

    tables = [torch.nn.EmbeddingBag(5, 4, mode="sum")]
    model = bagjit.distributed.shard(bagjit.nn.EmbeddingBagCollection(tables))
    weights = torch.ones(2, 1, requires_grad=True)
    Drop.apply(model(torch.tensor([[1], [3]]), per_sample_weights=weights)).backward()
    assert model.tables[0].weight.grad.equal(torch.zeros(5, 4))
    assert weights.grad.equal(torch.zeros(2, 1))
