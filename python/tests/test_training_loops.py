"""What training loops do between backward and step, with a recorded gradient in `.grad`."""

import copy
import gc
import io
import math

import pytest
import torch
import torch.distributed as dist
from support import BF16, assert_same, leaf
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import bagjit

ROWS = 40

pytestmark = pytest.mark.filterwarnings("ignore:a table of shape .* has a dense gradient")


class Model(nn.Module):
    def __init__(self, tied=False, sparse=False):
        super().__init__()
        self.table = nn.EmbeddingBag(ROWS, 4, mode="sum", sparse=sparse)
        self.head = nn.Linear(4, ROWS)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, indices, weights=None):
        return self.head(self.table(indices, None, weights)).square().mean()


def batch():
    return torch.randint(ROWS, (3, 2))


def plain(model, optimizer):
    model(batch()).backward()
    optimizer.step()
    optimizer.zero_grad()


def zeroing(owner, set_to_none, **defaults):
    def loop(model, optimizer):
        optimizer.defaults |= defaults
        model(batch()).backward()
        (model if owner == "model" else optimizer).zero_grad(set_to_none)
        model(batch()).backward()
        optimizer.step()

    return loop


def between(action):
    def loop(model, optimizer):
        model(batch()).backward()
        action(model.table.weight, [*model.parameters()])
        optimizer.step()
        model.zero_grad()

    return loop


def accumulating_after(action):
    def loop(model, optimizer):
        model(batch()).backward()
        action(model.table.weight, [*model.parameters()])
        plain(model, optimizer)

    return loop


def never_zeroing(model, optimizer):
    model(batch()).backward()
    optimizer.step()


def table_used_twice(model, optimizer):
    (model(batch()) + model(batch())).backward()
    optimizer.step()
    optimizer.zero_grad()


def backward_twice(model, optimizer):
    loss = model(batch())
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def gradient_of_something_else(model, optimizer):
    torch.autograd.grad(model(batch()), model.head.bias)
    torch.autograd.grad(model(batch()), model.table.weight)
    model(batch()).backward(inputs=[model.head.bias])
    plain(model, optimizer)


def gradients_set_by_hand(model, optimizer):
    parameters = [*model.parameters()]
    for p, g in zip(parameters, torch.autograd.grad(model(batch()), parameters), strict=True):
        p.grad = (g + g) / 4
    optimizer.step()


def inputs_changed_before_step(model, optimizer):
    indices, weights, grad = batch(), torch.rand(3, 2), torch.rand(3, 4)
    model.table(indices, None, weights).backward(grad)
    for buffer in indices, weights, grad:
        buffer.numpy().fill(0)  # which no version counter sees
    optimizer.step()
    optimizer.zero_grad()


def penalized_now_and_then(model, optimizer):
    for penalty, uses in (0.1, 1), (0.1, 2), (0, 1), (0, 1), (0.1, 1):
        loss = sum(model(batch()) for _ in range(uses))
        (loss + penalty * model.table.weight.square().sum() if penalty else loss).backward()
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def failed_backward(model, optimizer):
    plain(model, optimizer)
    failing = model.table.weight * 1  # its backward runs after the lookup's
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing.sum() + model(batch())).backward()
    optimizer.zero_grad()
    plain(model, optimizer)


def hooked(hook):
    def loop(model, optimizer):
        with model.table.weight.register_hook(hook):
            plain(model, optimizer)

    return loop


def scaled(overflow):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        scaler.scale(model(batch())).backward()
        if overflow:  # in the table's gradient alone
            model.table(batch()).backward(torch.full((3, 4), math.inf))
        else:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == (512 if overflow else 1024)
        optimizer.zero_grad()

    return loop


def set_data(table, _):
    table.grad.data = table.grad.data.sign()


LOOPS = {
    "plain": plain,
    "optimizer.zero_grad": zeroing("optimizer", True),
    "optimizer.zero_grad in place": zeroing("optimizer", False),
    "optimizer.zero_grad foreach": zeroing("optimizer", False, foreach=True),
    "model.zero_grad": zeroing("model", True),
    "model.zero_grad in place": zeroing("model", False),
    "grad = None": between(lambda table, _: setattr(table, "grad", None)),
    "clip_grad_norm_": between(lambda _, every: clip_grad_norm_(every, 0.1)),
    "clip_grad_norm_ foreach": between(lambda _, every: clip_grad_norm_(every, 0.1, foreach=True)),
    "clip_grad_norm_ inf": between(lambda _, every: clip_grad_norm_(every, 0.1, math.inf)),
    "clip_grad_value_": between(lambda _, every: clip_grad_value_(every, 0.01)),
    "clip, then accumulate": accumulating_after(lambda _, every: clip_grad_norm_(every, 0.1)),
    "grad.data.div_": between(lambda table, _: table.grad.data.div_(3)),
    "grad.data =": between(set_data),
    "grad[rows] = 0": between(lambda table, _: table.grad.__setitem__(slice(20), 0)),
    "grad[rows] += 1": between(lambda table, _: table.grad[:3].add_(1)),
    "view, then accumulate": accumulating_after(lambda table, _: table.grad.view(-1).mul_(2)),
    "penalty": between(lambda table, _: table.grad.add_(table.detach(), alpha=0.1)),
    "hook that scales": hooked(lambda grad: grad * 0.5),
    "hook that scales from the left": hooked(lambda grad: torch.tensor(0.5) * grad),
    "hook that masks": hooked(lambda grad: grad * (torch.arange(ROWS) % 2)[:, None]),
    "hook that reverses": hooked(lambda grad: grad * -0.5),
    "hook that keeps": hooked([].append),
    "GradScaler": scaled(overflow=False),
    "GradScaler with overflow": scaled(overflow=True),
} | {
    loop.__name__: loop
    for loop in (
        never_zeroing,
        table_used_twice,
        backward_twice,
        gradient_of_something_else,
        gradients_set_by_hand,
        inputs_changed_before_step,
        penalized_now_and_then,
        failed_backward,
    )
}


def trained(model, optim, loop, name="SGD", **options):
    torch.manual_seed(1)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.05, **options)
    for _ in range(3):
        loop(model, optimizer)
    return model.state_dict()


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("tied", [False, True])
def test_loop_does_what_it_does_in_pytorch(loop, tied):
    theirs = Model(tied)
    ours = bagjit.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(
        trained(ours, bagjit.optim, loop), trained(theirs, torch.optim, loop)
    )


def test_tied_table_gets_one_step_on_both_gradients():
    theirs = Model(tied=True)
    ours = bagjit.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(
        trained(ours, bagjit.optim, plain, "Adam", weight_decay=0.1),
        trained(theirs, torch.optim, plain, "Adam", weight_decay=0.1),
    )


@pytest.mark.parametrize(
    "look",
    [repr, copy.deepcopy, lambda g: g.norm(), lambda g: g.flatten(), lambda g: g.cpu().numpy()],
)
def test_looking_at_the_gradient_changes_nothing(look):
    model = bagjit.convert(Model())
    watched = between(lambda table, _: look(table.grad))
    assert_same(
        trained(copy.deepcopy(model), bagjit.optim, watched, "Adam", weight_decay=0.1),
        trained(model, bagjit.optim, plain, "Adam", weight_decay=0.1),
    )


def test_recorded_gradient_reads_as_the_dense_one():
    table = leaf(torch.zeros(3, 1))
    optimizer = bagjit.optim.SGD([table])
    bagjit.functional.embedding(torch.tensor([2, 2, 0]), table).sum().backward()
    saved = io.BytesIO()
    torch.save(table.grad, saved)
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == [[1], [0], [2]]
    assert (table.grad.tolist(), table.grad.sum()) == ([[1], [0], [2]], 3)

    del optimizer
    gc.collect()
    table.grad = None
    bagjit.functional.embedding(torch.tensor([1]), table).sum().backward()
    assert type(table.grad) is torch.Tensor


@pytest.mark.parametrize(
    "name",
    ["plain", "model.zero_grad in place", "clip_grad_norm_", "clip_grad_value_", "GradScaler"],
)
def test_no_table_sized_gradient_exists(name):
    model = Model()
    model.table = bagjit.nn.EmbeddingBag(100_000, 4, mode="sum")
    with torch.profiler.profile(profile_memory=True) as profile:
        trained(model, bagjit.optim, LOOPS[name])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 50_000


def test_accumulating_into_a_tied_table_keeps_one_dense_gradient():
    model = bagjit.convert(Model(tied=True))
    optimizer = bagjit.optim.SGD(model.parameters())
    for _ in range(5):
        model(batch()).backward()
    record = model.table.weight.grad.record
    assert len(record.parts) == 5
    assert record.ordinary.shape == (ROWS, 4)
    optimizer.step()


def test_clip_sees_unscaled_gradients():
    table = leaf(torch.zeros(1, 2))
    optimizer = bagjit.optim.SGD([table], lr=1, clip=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    loss = bagjit.functional.embedding(torch.tensor(0), table) @ torch.tensor([0.5, 3])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert table.tolist() == [[-0.5, -1]]


def test_cast_between_backward_and_step():
    module = bagjit.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False)
    optimizer = bagjit.optim.SGD(module.parameters(), lr=0.25)
    for dtype in BF16, torch.float32:
        module(torch.tensor([1])).sum().backward()
        assert module.to(dtype).weight.grad.dtype == dtype
    optimizer.step()
    assert module.weight.tolist() == [[1], [0.5]]


def test_step_invalidates_a_graph_that_read_the_table():
    model = bagjit.convert(Model(tied=True))
    optimizer = bagjit.optim.SGD(model.parameters())
    stale = model(batch())
    plain(model, optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


DATA_PARALLEL_CASES = [
    (False, False, False),
    (False, True, False),
    (True, False, False),
    (False, False, True),
]


def data_parallel_runs(rank=None):
    """Each case's weights after some steps: on one of two ranks, or in one process."""
    results = []
    for sparse, bucket_view, compile in DATA_PARALLEL_CASES:
        torch.manual_seed(0)
        model = wrapper = bagjit.convert(Model(sparse=sparse))
        if rank is not None:
            wrapper = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
            if compile:
                wrapper = torch.compile(wrapper, backend="aot_eager")
        optimizer = bagjit.optim.Adam(model.parameters(), lr=0.05, weight_decay=0.1)
        for _ in range(4):
            shares = torch.stack([batch(), batch()])
            wrapper(shares.flatten(0, 1) if rank is None else shares[rank]).backward()
            optimizer.step()
            model.zero_grad()
        results.append(model.state_dict())
    return [*results, unused_parameters_run(rank)]


class Branches(nn.Module):
    """Each table is used by one rank alone, and rank 1 makes no lookup at all."""

    def __init__(self):
        super().__init__()
        self.table = bagjit.nn.EmbeddingBag(ROWS, 4)
        self.bare = nn.Parameter(torch.randn(ROWS, 4))
        self.head = nn.Linear(4, 1)

    def forward(self, indices, rank):
        if rank == 1:
            return self.head(torch.ones(4)).sum()
        pooled = self.table(indices) + bagjit.functional.embedding_bag(indices, self.bare)
        return self.head(pooled).sum()


def unused_parameters_run(rank=None):
    torch.manual_seed(0)
    model = Branches()
    wrapper = None if rank is None else DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = bagjit.optim.Adam(model.parameters(), lr=0.05, weight_decay=0.1)
    for _ in range(3):
        indices = batch()
        loss = wrapper(indices, rank) if wrapper else (model(indices, 0) + model(indices, 1)) / 2
        loss.backward()
        optimizer.step()
        model.zero_grad()
    return model.state_dict()


def check_rank(rank, store, expected):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.testing.assert_close(data_parallel_runs(rank), expected)
    dist.destroy_process_group()


def test_distributed_data_parallel_follows_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store", data_parallel_runs()), nprocs=2)
