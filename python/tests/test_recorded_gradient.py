"""A recorded gradient acts as the dense one or raises, and grows no faster than the job."""

import copy
import ctypes
import io
import math
import pickle
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import BF16, FP32, assert_same, leaf, python_calls, random_bags
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils import dlpack

import bagjit
from bagjit._gradients import _deposit
from bagjit._pytorch import _torch_private
from bagjit.functional import embedding, embedding_bag

GRAD_OUTPUT = torch.tensor([[1.0, -2, 3, 0.5], [4, 0, -1, 2], [2, 1, 0.25, -3]])


def gradient(recorded, grad_output=GRAD_OUTPUT):
    table = torch.zeros(4, 4, requires_grad=True)
    optimizer = bagjit.optim.SGD([table]) if recorded else None
    embedding(torch.tensor([2, 0, 2]), table).backward(grad_output)
    assert (type(table.grad) is Tensor) == (optimizer is None)
    return table.grad


def contents(value):
    """What a result holds, in a form that `==` compares."""
    if isinstance(value, Tensor):
        if value.is_meta:
            return value.shape
        dense = value.detach().to_dense().resolve_conj()
        return value.shape, value.dtype, repr((dense + 0 * dense.new_ones(())).tolist())
    if isinstance(value, list | tuple):
        return [contents(element) for element in value]
    if isinstance(value, np.ndarray | torch.UntypedStorage | torch.TypedStorage):
        return value.tolist()
    return value if isinstance(value, int | float | complex | str | torch.dtype) else type(value)


def outcome(action, subject):
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return contents([action(subject), subject])
    except Exception as error:
        return error


def square():
    return torch.arange(16.0).view(4, 4) / 4 + torch.eye(4)


def fresh(argument):
    return argument.clone() if isinstance(argument, Tensor) else argument


def argument_lists():
    index, mask = torch.tensor([1, 3]), square() > 2
    yield from ([], [1], [0, 1], [(2, 8)], [(4, 4), (1, 4)], [BF16], [0, 1, 2], [abs])
    yield from ([square()], [square(), square()], [square(), 2], [square()[0]], [mask], [mask, 2])
    yield from ([0, index], [0, index, square()[:2]], [0, index, 2], [index], [mask, square()])


PUBLIC = [name for name in dir(Tensor) if not name.startswith("_")]
# Their results are addresses, names of the class, or uninitialized.
INCOMPARABLE = {"data_ptr", "const_data_ptr", "new", "new_empty", "new_empty_strided"}
# They change a tensor's shape or storage, or loop over its memory themselves.
REFUSED = {"apply_", "map_", "map2_", "as_strided_", "resize_", "resize_as_", "set_", "squeeze_"}
REFUSED |= {"unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}


def test_every_tensor_method_gives_the_dense_result_or_raises():
    torch.set_num_threads(1)
    dense, recorded = gradient(recorded=False), gradient(recorded=True)
    lists, refused, compared = list(argument_lists()), set(), set()
    for name in PUBLIC:
        actions = [lambda g, name=name: getattr(g, name)]
        if callable(getattr(Tensor, name)):
            actions = [lambda g, name=name, a=a: getattr(g, name)(*map(fresh, a)) for a in lists]
            actions.append(lambda g, name=name: getattr(square(), name)(g))
        for action in actions:
            expected = outcome(action, dense.clone())
            if isinstance(expected, Exception):
                continue
            actual = outcome(action, recorded.clone())
            if isinstance(actual, Exception):
                refused.add(name)
            elif name not in INCOMPARABLE:
                assert actual == expected, name
                compared.add(name)
    assert refused <= REFUSED
    assert len(compared) > 450


def through_torch_save(g):
    torch.save(g, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()))


def as_data_of_another(g):
    other = square()
    other.data = g
    return other + 1


WORKING = {
    "share_memory_": lambda g: (g.is_shared(), g.share_memory_().is_shared()),
    "data_ptr": lambda g: list((ctypes.c_float * 16).from_address(g.data_ptr())),
    "storage write": lambda g: g.untyped_storage().fill_(0),
    "numpy write": lambda g: g.numpy().fill(3),
    "asarray": np.asarray,
    "numpy from_dlpack": np.from_dlpack,
    "from_dlpack": lambda g: torch.from_dlpack(g).add_(1),
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "to another process": lambda g: pickle.loads(ForkingPickler.dumps(g)),
    "torch.save": through_torch_save,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "torch.tensor": torch.tensor,
    "Parameter": lambda g: nn.Parameter(g) * 2,
    "cat": lambda g: torch.cat([g, g]),
    "out": lambda g: torch.add(square(), 1, out=g),
    "added to itself": lambda g: g.mul_(2).add_(g),
    "added to a tensor": lambda g: square().add_(g),
    "added to, then viewed": lambda g: g.add_(square()).mul_(2).add_(g)[1:].neg_(),
    "foreach_add_": lambda g: torch._foreach_add_([g, square()], [square(), g]),
    "foreach_sqrt": lambda g: torch._foreach_sqrt([g.abs()]),
    "foreach_copy_": lambda g: torch._foreach_copy_([g], [square()]),
    "parameters_to_vector": lambda g: nn.utils.parameters_to_vector([g]),
    "as a table": lambda g: embedding_bag(torch.tensor([[0, 2]]), g),
    "as an output's gradient": lambda g: torch.autograd.grad(
        embedding(torch.arange(4), table := leaf(square())), table, g
    ),
}
# These go round the gradient's own methods.
MAY_RAISE = {
    "to_dlpack": lambda g: dlpack.from_dlpack(dlpack.to_dlpack(g)),
    "Tensor.numpy": Tensor.numpy,
    "Tensor.tolist": Tensor.tolist,
    "Tensor.data_ptr": lambda g: ctypes.c_float.from_address(Tensor.data_ptr(g)).value,
    "Tensor.untyped_storage": lambda g: Tensor.untyped_storage(g).clone(),
    "its bytes": lambda g: Tensor.untyped_storage(g)[3],
    "its sharing": lambda g: Tensor.untyped_storage(g).share_memory_(),
    "its swapping": lambda g: Tensor.untyped_storage(g).byteswap(FP32),
    "its resizing": lambda g: Tensor.untyped_storage(g).resize_(8) and None,
    "as_subclass": lambda g: g.as_subclass(Tensor) + 1,
    "Tensor": lambda g: Tensor(g) + 1,
    "asarray": lambda g: torch.asarray(g, copy=True),
    "data of another": as_data_of_another,
}


@pytest.mark.parametrize("action", WORKING.values(), ids=WORKING)
def test_other_ways_to_the_memory_work(action):
    expected = outcome(action, gradient(recorded=False))
    assert not isinstance(expected, Exception)
    assert outcome(action, gradient(recorded=True)) == expected


@pytest.mark.parametrize("name", MAY_RAISE)
@pytest.mark.parametrize("as_in_older_builds", [False, True])
def test_ways_round_its_methods_do_not_crash(name, as_in_older_builds, monkeypatch):
    if as_in_older_builds:
        monkeypatch.setattr(_torch_private, "forbid_access", _torch_private._forbid_access_by_flags)
        if isinstance(refusal := outcome(gradient, True), Exception):
            assert torch.__version__ >= "2.15"  # whose storages have other flags
            assert "_set_storage_data_ptr_access_error_msg" in str(refusal)
            return
    actual = outcome(MAY_RAISE[name], gradient(recorded=True))
    assert isinstance(actual, Exception) or actual == outcome(MAY_RAISE[name], gradient(False))


def stepped_model(recorded):
    torch.default_generator.manual_seed(0)
    model = nn.Sequential(bagjit.nn.EmbeddingBag(5, 4, mode="sum"))
    optimizer = (bagjit.optim if recorded else torch.optim).SGD(model.parameters(), lr=0.5)
    model(torch.tensor([[2], [0], [2]])).backward(GRAD_OUTPUT)
    optimizer.step()
    return model, optimizer


def test_every_module_method_gives_the_dense_result():
    state = stepped_model(recorded=False)[0].state_dict()
    lists = [(), (False,), (BF16,), ("cpu",), ("meta",), ("0",), ("0.weight",), (state,), (id,)]
    calls = [(n, a, {}) for n in dir(nn.Module) if not n.startswith("_") for a in lists]
    calls += [("to_empty", (), {"device": "cpu"}), ("load_state_dict", (state,), {"assign": True})]
    compared = set()
    for name, arguments, options in calls:
        if name == "compile":
            continue  # test_compile.py has it

        def action(model, name=name, arguments=arguments, options=options):
            result = getattr(model, name)(*arguments, **options)
            weight = model[0].weight
            return weight.grad.shape if name == "to_empty" else (result, weight, weight.grad)

        (dense, _), (recorded, _optimizer) = stepped_model(False), stepped_model(True)
        if not isinstance(expected := outcome(action, dense), Exception):
            assert outcome(action, recorded) == expected, (name, arguments)
            compared.add(name)
    assert compared >= {"share_memory", "to", "type", "double", "to_empty", "zero_grad", "apply"}


def test_training_goes_on_after_share_memory():
    (theirs, their_optimizer), (ours, our_optimizer) = stepped_model(False), stepped_model(True)
    for model, optimizer in (theirs, their_optimizer), (ours, our_optimizer):
        model.share_memory()
        assert model[0].weight.grad.is_shared()
        model(torch.tensor([[1], [0], [4]])).backward(GRAD_OUTPUT)
        optimizer.step()
    assert_same(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("closure", [None, "by position", "by name"])
def test_sparse_adam_steps_a_table_that_a_fused_optimizer_holds(closure):
    theirs = nn.EmbeddingBag(5, 4, mode="sum", sparse=True)
    ours = bagjit.convert(copy.deepcopy(theirs))
    _kept = bagjit.optim.Adam(ours.parameters())
    for module in ours, theirs:
        optimizer = torch.optim.SparseAdam(module.parameters(), lr=0.1)
        for rows in [[2], [0], [2]], [[1], [0], [4]]:

            def backward(module=module, rows=rows):
                module.zero_grad()
                module(torch.tensor(rows)).backward(GRAD_OUTPUT)

            if closure == "by name":
                optimizer.step(closure=backward)
            else:
                optimizer.step(backward if closure else backward())
    torch.testing.assert_close(ours.weight, theirs.weight)


def largest_allocation(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    return result, max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("value", [1, math.inf, -math.inf, math.nan])
def test_asking_whether_it_is_finite_takes_no_table_of_memory(value):
    def ask(g):
        masks = [g.isfinite(), torch.isnan(g), torch.isinf(g), g != g, g.isneginf(), g == 0]
        masks += [~g.isfinite(), g.isnan() | g.isinf()]
        return [(mask.all(), mask.any(), mask.sum()) for mask in masks]

    table = leaf(torch.zeros(100_000, 4))
    _optimizer = bagjit.optim.SGD([table])
    embedding(torch.tensor([7, 9]), table).backward(torch.tensor([[1.0, 2, value, 0]] * 2))
    answers, size = largest_allocation(lambda: ask(table.grad))
    assert_same(answers, ask(table.grad.to_dense()))
    assert size < 10_000


def test_mask_of_a_gradient_is_an_ordinary_tensor_in_all_else():
    def use(g):
        mask = g.isnan()
        before = mask.nonzero(), g.masked_fill(mask, 5), repr(mask), mask & square().bool()
        mask[1] = True
        return before, mask.sum(), mask.numpy(), copy.deepcopy(mask)

    grad_output = GRAD_OUTPUT.where(GRAD_OUTPUT != 4, math.nan)
    assert contents(use(gradient(True, grad_output))) == contents(use(gradient(False, grad_output)))


@pytest.mark.parametrize("exposed", [False, True])
def test_many_backward_calls_take_memory_near_a_dense_gradient(exposed):
    table, most = leaf(torch.zeros(1000, 128)), 0
    optimizer = bagjit.optim.SGD([table], lr=1, weight_decay=1)
    table.data[-1] = 1  # which is never looked up
    counts, grad_output = torch.zeros(1000), torch.ones(2048, 128)
    for _ in range(40):
        indices = torch.randint(999, (2048, 1))
        embedding_bag(indices, table).backward(grad_output)
        counts += indices.flatten().bincount(minlength=1000)
        most = max(most, len(table.grad.record.parts))
        if exposed:
            table.grad.numpy()
    assert most <= 4
    optimizer.step()
    assert table[:, 0].tolist() == [*(-counts[:-1]).tolist(), 1]


def test_many_tiny_backward_calls_keep_few_batches_and_the_same_bits():
    indices, grads = torch.randint(100, (1000, 1)), torch.randn(1000, 1, 4)
    tables = [leaf(torch.zeros(100_000, 4)) for _ in range(2)]
    optimizer = bagjit.optim.Adam(tables)
    embedding(indices, tables[0]).backward(grads)
    for index, grad in zip(indices, grads, strict=True):
        embedding(index, tables[1]).backward(grad)
    assert len(tables[1].grad.record.parts) < 300
    optimizer.step()
    assert_same(tables[1], tables[0])


@pytest.mark.parametrize("set_late", [False, True])
def test_clip_acts_on_each_bag_of_many_backward_calls(set_late):
    table = leaf(torch.zeros(1, 1))
    optimizer = bagjit.optim.SGD([table], lr=1, clip=None if set_late else 1)
    for _ in range(300):
        embedding(torch.tensor([0]), table).backward(torch.tensor([[5.0]]))
    optimizer.param_groups[0]["clip"] = 1
    if set_late:
        with pytest.raises(RuntimeError, match="clip = 1: must be set before backward"):
            optimizer.step()
    else:
        optimizer.step()
    assert table.item() == (0 if set_late else -300)


def test_work_on_each_table_of_a_collection_does_not_read_the_others():
    def calls(count):
        tables = [bagjit.nn.EmbeddingBag(3, 2) for _ in range(count)]
        collection = bagjit.nn.EmbeddingBagCollection(tables)
        groups = [{"params": [t.weight], "lr": 1 + n} for n, t in enumerate(tables)]
        optimizer = bagjit.optim.SGD(groups, max_grad_norm=1)
        collection(torch.zeros(count, dtype=torch.int64), torch.arange(count + 1)).sum().backward()
        return python_calls(optimizer.step)

    calls(1)
    assert calls(100) < 11 * calls(10)


@pytest.mark.parametrize("seed", range(12))
def test_random_accumulation_over_a_collection_matches_dense_gradients(seed):
    torch.manual_seed(seed)
    modes = ["sum", "mean", "max", "sum"]
    tables = [bagjit.nn.EmbeddingBag(9, 1 + n, mode=mode) for n, mode in enumerate(modes)]
    ours = bagjit.nn.EmbeddingBagCollection(tables, [2, 0, 1, 0, 3])
    theirs, runs = copy.deepcopy(ours), []
    for model, optim in (ours, bagjit.optim), (theirs, torch.optim):
        torch.manual_seed(seed)
        weights = [*model.parameters()]
        groups = [{"params": [w], "lr": 1 + seed % 2 * n} for n, w in enumerate(weights)]
        optimizer = optim.SGD(groups)
        for choice in [0, *torch.randint(7, (seed,)).tolist()]:
            weight = weights[torch.randint(4, ())]
            indices, offsets = random_bags(9, 15)
            if choice < 3:
                bags = {"lengths": offsets.diff()} if choice else {"offsets": offsets}
                scales = torch.rand(len(indices)) if choice == 2 else None
                model(indices, per_sample_weights=scales, **bags).backward(torch.randn(3, 11))
            elif choice == 3:
                embedding(indices, weight).sum().backward()
            elif choice == 4:
                weight.grad.mul_(-0.5)
            elif choice == 5:
                weight.square().sum().backward()
            else:
                weight.grad[0] += 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()
        runs.append(weights)
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("where", ["after accumulation", "accumulator", "lookup"])
@pytest.mark.parametrize("earlier_passes", [0, 2])
def test_hooks_see_the_gradient(where, earlier_passes):
    table, seen = leaf(torch.zeros(4, 4)), []
    optimizer = bagjit.optim.SGD([table])
    for _ in range(earlier_passes):
        embedding(torch.tensor([1]), table).sum().backward()
        optimizer.zero_grad()
    output = embedding(torch.tensor([2, 0, 2]), table)
    if where == "after accumulation":
        table.register_post_accumulate_grad_hook(lambda table: seen.append(table.grad))
    elif where == "accumulator":
        get_gradient_edge(table).node.register_prehook(seen.extend)
    else:
        output.grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0]))
    output.backward(GRAD_OUTPUT)
    assert contents([*seen, table.grad]) == contents([gradient(recorded=False)] * 2)


@pytest.mark.parametrize("hooked", [0, 1])
def test_a_hook_on_one_of_two_lookups_sees_its_gradient(hooked):
    table, seen = leaf(torch.zeros(4, 4)), []
    _optimizer = bagjit.optim.SGD([table])
    outputs = [embedding(torch.tensor([2, 0, 2]), table) for _ in range(2)]
    outputs[hooked].grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0].clone()))
    torch.autograd.backward(outputs, [GRAD_OUTPUT] * 2)
    assert contents([*seen, table.grad / 2]) == contents([gradient(recorded=False)] * 2)


def test_hooks_are_looked_for_again_only_when_one_was_registered(monkeypatch):
    table, probed = leaf(torch.zeros(4, 4)), []
    _optimizer = bagjit.optim.SGD([table])
    is_watched = _deposit._NEEDS.is_watched
    monkeypatch.setattr(_deposit._NEEDS, "is_watched", lambda t: probed.append(t) or is_watched(t))
    for expected in 1, 2:
        for _ in range(3):
            embedding(torch.tensor([1]), table).sum().backward()
        assert len(probed) == expected
        leaf(torch.zeros(1)).register_hook(print)


@pytest.mark.filterwarnings("ignore:a table of shape")
def test_penalty_that_recurs_is_not_copied_and_one_that_ends_leaves_other_rows_alone():
    table, addresses = leaf(torch.ones(3, 1)), []
    optimizer = bagjit.optim.SGD([table], lr=1, weight_decay=1)
    for penalized in True, True, False:
        optimizer.zero_grad()
        table.data.fill_(1)
        loss, doubled = embedding(torch.tensor([0]), table).sum(), table.clone()
        doubled.register_hook(lambda g: addresses.append((own := 2 * g).data_ptr()) or own)
        (loss + doubled.sum() if penalized else loss).backward()
        if penalized:
            assert (table.grad.record.ordinary.data_ptr() == addresses[-1]) == (len(addresses) > 1)
        optimizer.step()
        assert table.flatten().tolist() == ([-3, -2, -2] if penalized else [-1, 1, 1])


KEEPERS = {
    "nothing": lambda table: None,
    "itself": lambda table: table.grad,
    "an alias": lambda table: table.grad.detach(),
    "a view": lambda table: table.grad.view(4, 4),
    "a clone": lambda table: table.grad.clone(),
    "a scale": lambda table: table.grad.mul_(3).clone().div_(3),
    "an attribute": lambda table: setattr(table.grad, "note", 1),
    "requires_grad": lambda table: setattr(table.grad, "requires_grad", True),
    "fewer rows": lambda table: setattr(table, "data", table.data[:3]),
    "another type": lambda table: setattr(table, "data", table.data.to(BF16)),
}


@pytest.mark.parametrize("keep", KEEPERS)
def test_zero_grad_leaves_nothing_for_the_next_gradient_and_changes_none_that_is_kept(keep):
    table = leaf(torch.zeros(4, 4))
    optimizer = bagjit.optim.SGD([table])
    embedding(torch.tensor([3]), table).sum().backward()
    kept = KEEPERS[keep](table)
    optimizer.zero_grad()
    embedding(torch.tensor([1]), table).sum().backward()
    assert_same(table.grad.to_dense(), torch.zeros_like(table).index_fill_(0, torch.tensor(1), 1))
    assert not table.grad.requires_grad
    assert not hasattr(table.grad, "note")
    assert kept is None or kept.to_dense()[:, 0].tolist() == [0, 0, 0, 1]


def test_a_gradient_that_only_pytorch_or_a_weak_reference_knows_is_not_used_again():
    table, other = leaf(torch.zeros(4, 4)), leaf(torch.zeros(4, 4))
    optimizer = bagjit.optim.SGD([table])
    embedding(torch.tensor([3]), table).sum().backward()
    other.grad = table.grad
    optimizer.zero_grad()
    embedding(torch.tensor([1]), table).sum().backward()
    assert other.grad.to_dense()[:, 0].tolist() == [0, 0, 0, 1]
    reference = weakref.ref(table.grad)
    optimizer.zero_grad()
    assert reference() is None


def test_a_backward_in_inference_mode_leaves_later_gradients_writable():
    table = leaf(torch.zeros(4, 4))
    optimizer = bagjit.optim.SGD([table])
    for infers in True, False:
        optimizer.zero_grad()
        loss = embedding(torch.tensor([3]), table).sum()
        with torch.inference_mode(infers):
            loss.backward()
    assert table.grad.mul_(2).to_dense().sum() == 8
