"""The tables of a converted model share one autograd node, and nothing but the speed shows it."""

import copy
import gc
import pickle
import random
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from support import assert_same, python_calls
from torch import nn
from torch._dynamo import compiled_autograd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import bagjit

ROWS, ALL = 7, range(5)
pytestmark = pytest.mark.filterwarnings("ignore:a table of shape", "ignore:Using backward")


class Fields(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            [
                nn.Embedding(ROWS, 2, sparse=True),
                nn.Embedding(ROWS, 3, padding_idx=1),
                nn.EmbeddingBag(ROWS, 2, mode="mean", sparse=True),
                nn.EmbeddingBag(ROWS, 4, mode="sum"),
                nn.Embedding(ROWS, 2, scale_grad_by_freq=True),
            ]
        )

    def look_up(self, number, ids):
        if number == 3:
            starts = torch.arange(len(ids)) * 2
            return self.tables[3](ids.flatten(), starts, ids.flatten() / 4)
        return self.tables[number](ids)

    def forward(self, ids, used=ALL):
        return [self.look_up(number, ids) for number in used]


def batch(size=3):
    return torch.randint(ROWS, (size, 2))


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs)


def nodes_of(outputs):
    return len({output.grad_fn for output in outputs})


def warmed(model):
    for _ in range(3):
        loss_of(model(batch())).backward()
        model.zero_grad()
    return model


def plain(model):
    loss_of(model(batch())).backward()


def some_are_not_called(model):
    loss_of(model(batch(), random.sample(ALL, 3))).backward()


def some_are_not_in_the_loss(model):
    loss_of(random.sample(model(batch()), 2)).backward()


def called_twice(model):
    loss_of(model(batch(), [0, 0, 1, 2, 3, 4, 2]) + model(batch(2))).backward()


def separate_backward_calls(model):
    for output in random.sample(model(batch()), 5):
        loss_of([output]).backward()


def next_forward_comes_first(model):
    first = model(batch())
    loss_of(first[:2]).backward()
    second = model(batch())
    loss_of(first[2:]).backward()
    loss_of(second).backward()


def autograd_grad(model):
    outputs, weights = model(batch()), list(model.parameters())
    wanted = [weights[0], weights[3], weights[4], outputs[1], outputs[2]]
    return torch.autograd.grad(loss_of(outputs[:2] + outputs[3:4]), wanted, allow_unused=True)


def only_some_inputs(model):
    loss_of(model(batch())).backward(inputs=[model.tables[2].weight])


def second_order(model):
    weight = model.tables[1].weight
    (first,) = torch.autograd.grad(loss_of(model(batch())[1:2]), weight, create_graph=True)
    first.square().sum().backward()


def retain_graph(model):
    outputs = model(batch())
    loss_of(outputs).backward(retain_graph=True)
    outputs[0].sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        outputs[0].sum().backward()
    loss_of(outputs[1:]).backward()


def outputs_changed_in_place(model):
    outputs = model(batch())
    saved = outputs[0].square()
    outputs[1].mul_(2).relu_()
    outputs[2][0] = 1
    loss_of([saved, *outputs]).backward()


def indices_changed_in_place(model):
    ids, others = batch(), batch()
    outputs = model(ids, [0]) + model(others, [1, 2, 3, 4])
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()
    loss_of(outputs[1:]).backward()


def bad_index(model):
    outputs = model(batch(), [0])
    with pytest.raises(IndexError):
        model.look_up(1, batch() + ROWS)
    loss_of(outputs + model(batch(), [1, 2, 3, 4])).backward()


def checkpointing(model, reentrant=False):
    ids, scale = batch(), torch.ones((), requires_grad=True)

    def inner(scale):
        return loss_of(model(ids, [1, 2])) * scale

    before = loss_of(model(ids, [0]))
    middle = checkpoint(inner, scale, use_reentrant=reentrant)
    (before + middle + loss_of(model(ids, [3, 4]))).backward()


def reentrant_checkpointing(model):
    checkpointing(model, reentrant=True)


def another_batch_size(model):
    loss_of(model(batch(random.randrange(1, 6)))).backward()


def a_size_for_each(model):
    loss_of([model.look_up(number, batch(random.randrange(1, 4))) for number in ALL]).backward()


def no_backward(model):
    return [output.detach() for output in model(batch(), random.sample(ALL, 2))]


def backward_in_another_thread(model):
    thread = threading.Thread(target=loss_of(model(batch(), [0, 1, 2])).backward)
    thread.start()
    thread.join()


def hooks(model):
    outputs, seen = model(batch()), []
    handles = [
        tensor.register_hook(lambda gradient: seen.append(1) or gradient * 2)
        for tensor in (*outputs, model.tables[1].weight, model.tables[3].weight)
    ]
    torch.autograd.graph.register_multi_grad_hook(outputs[:3], lambda grads: seen.append(10))
    outputs[1].retain_grad()
    loss_of(outputs[:2]).backward()
    for handle in handles:
        handle.remove()
    return sum(seen), outputs[1].grad


def hooks_of_outputs_that_are_gone_or_come_late(model):
    outputs = model(batch(), [0, 1, 2, 3])
    outputs.pop().register_hook(torch.neg)
    loss_of(outputs[:1] + model(batch(), [0])).backward()
    outputs[2].register_hook(torch.neg)
    loss_of(outputs[1:2]).backward()
    loss_of(outputs[2:]).backward()


def frozen_or_replaced(model):
    model(batch(), [0])
    model.tables[1].requires_grad_(False)
    weight = model.tables[2].weight
    model.tables[2].weight = other = nn.Parameter(weight.detach() + 1)
    loss_of(model(batch(), [1, 2, 3])).backward()
    model.tables[1].requires_grad_()
    model.tables[2].weight = weight
    return other.grad


def computed_tables(model):
    tables = {name: weight.exp() for name, weight in model.named_parameters() if ".1." in name}
    tables["tables.4.weight"] = model.tables[4].weight.exp()
    for output in torch.func.functional_call(model, tables, batch()):
        loss_of([output]).backward()


def resized(model):
    model(batch())
    weight = model.tables[1].weight
    weight.data = torch.cat([weight.data, weight.data[:1]])
    plain(model)


def inference_indices(model):
    with torch.inference_mode():
        ids = batch()
    loss_of(model(ids if "bagjit" in repr(model) else ids.clone(), [0, 1, 2])).backward()


def penalty(model):
    (loss_of(model(batch())) + model.tables[1].weight.square().sum()).backward()


STEPS = [
    *(plain, some_are_not_called, some_are_not_in_the_loss, called_twice, separate_backward_calls),
    *(next_forward_comes_first, autograd_grad, only_some_inputs, second_order, retain_graph),
    *(outputs_changed_in_place, indices_changed_in_place, bad_index, checkpointing, no_backward),
    *(reentrant_checkpointing, another_batch_size, a_size_for_each, backward_in_another_thread),
    *(hooks, hooks_of_outputs_that_are_gone_or_come_late, frozen_or_replaced, penalty),
    *(inference_indices, computed_tables, resized),
]


def densely(value):
    if isinstance(value, list | tuple):
        return list(map(densely, value))
    return value.detach().to_dense().clone() if isinstance(value, torch.Tensor) else value


def compare(steps, seed, fused):
    theirs, runs = Fields(), []
    ours = bagjit.convert(copy.deepcopy(theirs))
    for model in ours, theirs:
        torch.manual_seed(seed)
        random.seed(seed)
        optim = bagjit.optim if fused and model is ours else torch.optim
        optimizer, results = optim.SGD(model.parameters(), lr=0.01), []
        for step in steps:
            results.append(densely([step(model), [p.grad for p in model.parameters()]]))
            optimizer.step()
            optimizer.zero_grad()
        runs.append([results, list(model.parameters())])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step_matches_pytorch(step, fused):
    compare([plain, plain, plain, step, step, plain, step], 0, fused)


@pytest.mark.parametrize("seed", range(8))
def test_random_steps_match_pytorch(seed):
    compare(random.Random(seed).choices(STEPS + [plain] * 10, k=25), seed, fused=seed % 2)


def test_one_node_serves_any_batch_size_and_copies_of_the_model():
    model = warmed(bagjit.convert(Fields()))
    pickled = pickle.dumps(model)
    assert b"_operations" not in pickled
    for twin in model, warmed(copy.deepcopy(model)), warmed(pickle.loads(pickled)):
        for size in 3, 5, 1:
            outputs = twin(batch(size))
            assert nodes_of(outputs) == 1
            assert nodes_of(twin(batch(size))) == 5
            loss_of(outputs).backward()


def test_outputs_do_not_wait_for_backward():
    outputs = warmed(bagjit.convert(Fields()))(batch())
    joined, kept = torch.cat([output.flatten() for output in outputs]), weakref.ref(outputs[0])
    del outputs
    assert joined.requires_grad
    assert kept() is None


def test_a_huge_batch_makes_no_output_ahead():
    model = warmed(bagjit.convert(Fields()))
    assert nodes_of(model(batch(600_000), [0, 1])) == 2


def test_sharing_changes_no_bit():
    shared, ids = warmed(bagjit.convert(Fields())), batch(50)
    apart = copy.deepcopy(shared)
    for table in apart.tables:
        bagjit.convert(table)
    for model, nodes in (shared, 1), (warmed(apart), 5):
        outputs = model(ids)
        assert nodes_of(outputs) == nodes
        loss_of(outputs).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (shared, apart)))


def test_a_sparse_gradient_is_marked_coalesced_only_if_it_is():
    model, ids = warmed(bagjit.convert(Fields())), torch.tensor([[4, 1], [4, 2]])
    first, other = model.tables[0].weight, model.tables[2].weight
    unsorted = nn.functional.embedding(torch.tensor([4, 2, 1]), other, sparse=True)
    loss_of([*model(ids), unsorted]).backward()
    assert first.grad.is_coalesced()
    assert not other.grad.is_coalesced()
    first.grad = torch.sparse_coo_tensor([[1, 1, 1]], torch.ones(3, 2), first.shape)
    torch.autograd.grad(loss_of(model(ids)), first)
    assert not first.grad.is_coalesced()


@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
def test_backward_runs_no_python_for_each_table(optim):
    def calls(count):
        tables = bagjit.convert(nn.ModuleList(nn.Embedding(ROWS, 2) for _ in range(count)))
        optimizer = optim.SGD(tables.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            found = python_calls(loss_of([table(batch()) for table in tables]).backward)
        return found

    assert calls(20) == calls(2)


@pytest.mark.parametrize("optim", [torch.optim, bagjit.optim])
def test_no_batch_outlives_its_step_and_no_table_its_model(optim):
    model, ids = warmed(bagjit.convert(Fields())), batch()
    optimizer = optim.SGD(model.parameters())
    outputs = model(ids, [0, 1, 2])
    assert nodes_of(outputs) == 1
    loss = loss_of(outputs[:2])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    kept = [weakref.ref(tensor) for tensor in (ids, *outputs)]
    del ids, outputs, loss
    assert not any(reference() is not None for reference in kept)

    model(batch(), [0])
    kept = [weakref.ref(table) for table in model.parameters()]
    del model, optimizer
    gc.collect()
    assert not any(reference() is not None for reference in kept)


@pytest.mark.parametrize("fused", [False, True])
def test_threads_train_one_model(fused):
    theirs, nodes = Fields(), []
    ours, batches = bagjit.convert(copy.deepcopy(theirs)), [batch(1 + n % 3) for n in range(40)]
    _optimizer = fused and bagjit.optim.SGD(ours.parameters())

    def work(model, own):
        for ids in own:
            nodes.append(nodes_of(outputs := model(ids)))
            loss_of(outputs).backward()

    threads = [threading.Thread(target=work, args=(ours, batches[n::4])) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(nodes) == [1] * 36 + [5] * 4
    work(theirs, batches)
    grads = (densely([p.grad for p in model.parameters()]) for model in (ours, theirs))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("passes", range(4))
def test_any_pass_may_create_a_graph(passes):
    theirs, ids = Fields(), batch()
    ours = bagjit.convert(copy.deepcopy(theirs))
    for model in ours, theirs:
        for _ in range(passes):
            loss_of(model(ids)).backward()
            model.zero_grad()
        loss_of(model(ids)).backward(create_graph=True)
    grads = (densely([p.grad for p in model.parameters()]) for model in (ours, theirs))
    torch.testing.assert_close(*grads)


def test_unused_tables_under_distributed_data_parallel(monkeypatch):
    theirs, runs = Fields(), []
    theirs.tables[0].sparse = theirs.tables[2].sparse = False
    ours = warmed(bagjit.convert(copy.deepcopy(theirs)))
    ours(batch(), [0])  # leaves a node open
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for model in ours, theirs:
            torch.manual_seed(0)
            wrapper, grads = DistributedDataParallel(model, find_unused_parameters=True), []
            for used in [1, 2], ALL, [0, 3], [4], ALL:
                model.zero_grad()
                loss_of(wrapper(batch(), used)).backward()
                grads.append(densely([p.grad for p in model.parameters()]))
            runs.append(grads)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*runs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("unused", [0, 2])
@pytest.mark.parametrize("fused", [False, True])
def test_compiled_autograd(fused, unused):
    def compiled(model):
        outputs = model(batch(), [1, 3, 4])
        loss = loss_of(outputs[:unused] + outputs[unused + 1 :])
        if "bagjit" not in repr(model):
            return loss.backward()
        with compiled_autograd._enable(torch.compile(backend="aot_eager")):
            return loss.backward()

    torch.compiler.reset()
    compare([plain, compiled, compiled, compiled, plain], 0, fused)
    torch.compiler.reset()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_late", [False, True])
def test_an_unused_table_does_not_run_its_hooks_for_after_a_gradient(is_late, fused):
    model, called = warmed(bagjit.convert(Fields())), []
    _optimizer = fused and bagjit.optim.SGD(model.parameters())
    early = model(batch()) if is_late else None
    for number, table in enumerate(model.tables):
        table.weight.register_post_accumulate_grad_hook(lambda _, n=number: called.append(n))
    if is_late:
        assert nodes_of(early) == 1
        weights = list(model.parameters())
        torch.autograd.grad(loss_of(early[:1]), weights, retain_graph=True, allow_unused=True)
        (loss_of(early[:1]) + model.tables[3].weight.sum()).backward()
        assert sorted(called) == [0, 3]
        loss_of(early[1:2]).backward()
        assert called[2:] == [1]
    for used in [0, 3], ALL, [1]:
        called.clear()
        loss_of(model(batch(), used)).backward()
        assert sorted(called) == list(used)


def negated(*gradients):
    return tuple(each if each is None else -each for each in gradients[0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_one_lookups_node_leaves_the_others_alone(register, fused):
    def hooked(model):
        outputs = model(batch())
        getattr(outputs[1].grad_fn, register)(negated)
        loss_of(outputs).backward()

    def given_other_memory(model):
        model.tables[1].weight.data = model.tables[1].weight.data.clone()

    compare([hooked, hooked, plain, given_other_memory, hooked], 0, fused)


def test_a_shared_node_refuses_a_hook_and_the_next_step_takes_it():
    model = warmed(bagjit.convert(Fields()))
    outputs = model(batch())
    with pytest.raises(RuntimeError, match="grad_fn is shared"):
        outputs[1].grad_fn.register_prehook(negated)
    loss_of(outputs).backward()
    assert nodes_of(model(batch())) == len(ALL)
    assert nodes_of(warmed(bagjit.convert(Fields()))(batch())) == 1


def test_a_model_that_its_tables_refer_to_is_freed_after_a_forward_alone():
    model = warmed(bagjit.convert(Fields()))
    model.tables[0].weight.owner = model
    assert nodes_of(model(batch())) == 1
    kept = weakref.ref(model)
    del model
    gc.collect()
    assert kept() is None
