import inspect
import random

import pytest
import torch
from support import (
    BF16,
    FP32,
    FP64,
    MODES,
    TRAINED_TYPES,
    assert_rounded_once,
    assert_same,
    leaf,
    random_bags,
)
from torch.nn import functional as pytorch

import bagjit
from bagjit import functional as ours


@pytest.mark.parametrize(
    "name", [name for name in ours.__all__ if name not in ("embedding_dot", "hash_ids")]
)
def test_signature_is_pytorchs(name):
    def defaults(library):
        parameters = inspect.signature(getattr(library, name)).parameters
        return [(p.name, p.default, p.kind) for p in parameters.values()]

    assert defaults(ours) == defaults(pytorch)


def restride(tensor, pick):
    """The same values, in one of several layouts."""
    layout = pick(["contiguous", "gaps", "padded", "transposed"])
    if layout == "gaps":
        return torch.stack([tensor, tensor], dim=-1)[..., 0]
    if layout == "padded":
        return pytorch.pad(tensor, (1, 2))[..., 1:-2]
    return tensor.mT.contiguous().mT if layout == "transposed" and tensor.ndim == 2 else tensor


@pytest.mark.parametrize("seed", range(200))
def test_embedding_bag_follows_pytorch_in_fp64(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    rows, width = pick([1, 7, 50]), pick([1, 3, 8, 17, 64, 130, 600])
    dtype, mode, index_type = pick([*TRAINED_TYPES, FP64]), pick(MODES), pick([torch.int32, int])
    options = {"mode": mode, "padding_idx": pick([None, 0, -1])}
    indices, offsets = (t.to(index_type) for t in random_bags(rows, pick([1, 9]), pick([1, 12])))
    form = pick(["starts", "offsets", "2-D"])
    if form == "2-D":
        indices, offsets = torch.randint(rows, (5, pick([1, 4])), dtype=index_type), None
    elif form == "starts":
        offsets = offsets[:-1]
    options["include_last_offset"] = form == "offsets"
    sparse = mode != "max" and pick([False, True])

    inputs = [torch.randn(rows, width).to(dtype)]
    if mode == "sum" and pick([False, True]):
        inputs.append(torch.randn(indices.shape).to(pick([dtype, FP64 if dtype == FP64 else FP32])))

    def run(library, inputs, grad, sparse=False):
        table, weights = [*inputs, None][:2]
        output = library.embedding_bag(
            restride(indices, pick),
            table,
            offsets if offsets is None else restride(offsets, pick),
            per_sample_weights=weights,
            sparse=sparse,
            **options,
        )
        return [output, *torch.autograd.grad(output, inputs, grad)]

    bags = len(indices) if offsets is None else len(offsets) - (form == "offsets")
    grad = torch.randn(bags, width).to(dtype)
    found = run(
        ours, [restride(t, pick).requires_grad_() for t in inputs], restride(grad, pick), sparse
    )
    exact = run(pytorch, [leaf(t, FP64) for t in inputs], grad.double())
    if mode == "max":
        terms = [0, grad.double().abs().sum(0)]
    else:
        terms = run(pytorch, [leaf(t.abs(), FP64) for t in inputs], grad.double().abs())

    assert [t.dtype for t in found] == [dtype, *(t.dtype for t in inputs)]
    assert found[1].is_sparse == sparse
    for actual, expected, size in zip(found, exact, terms, strict=True):
        assert_rounded_once(actual.to_dense(), expected, size)


@pytest.mark.parametrize("seed", range(60))
def test_embedding_follows_pytorch_in_fp64(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    table = torch.randn(9, pick([0, 1, 5, 64, 300])).to(pick([*TRAINED_TYPES, FP64]))
    indices = torch.randint(9, pick([(), (0,), (30,), (4, 5), (2, 0, 3), (2, 3, 4)]))
    options = {"padding_idx": pick([None, 2, -1]), "scale_grad_by_freq": pick([False, True])}
    grad = torch.randn(*indices.shape, table.shape[1]).to(table.dtype)

    def run(library, table, grad, **more):
        output = library.embedding(indices, table, **options, **more)
        return output, torch.autograd.grad(output, table, grad)[0].to_dense()

    output, gradient = run(ours, leaf(table), restride(grad, pick), sparse=pick([False, True]))
    assert_same(output, table[indices])
    if table.numel():
        _, exact = run(pytorch, leaf(table, FP64), grad.double())
        _, terms = run(pytorch, leaf(table, FP64), grad.double().abs())
        assert_rounded_once(gradient, exact, terms)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_scale_grad_by_freq_divides_by_the_rows_count(mode):
    indices, offsets = random_bags(5, 20)
    table = leaf(torch.randn(5, 3), FP64)
    plain, scaled = (
        torch.autograd.grad(
            ours.embedding_bag(indices, table, offsets[:-1], None, 2, by_freq, mode).sum(), table
        )[0]
        for by_freq in (False, True)
    )
    torch.testing.assert_close(scaled, plain / indices.bincount(minlength=5)[:, None])


def test_fp32_sum_has_pytorchs_bits():
    indices, offsets = random_bags(100, 50, 30)
    arguments = indices, torch.randn(100, 33), offsets[:-1]
    assert_same(
        ours.embedding_bag(*arguments, mode="sum"), pytorch.embedding_bag(*arguments, mode="sum")
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 1])
def test_gradcheck(mode, padding_idx):
    indices, offsets = random_bags(5)
    weights = leaf(torch.randn(len(indices)), FP64) if mode == "sum" else None

    def bag(table, weights):
        return ours.embedding_bag(
            indices, table, offsets[:-1], None, 2, False, mode, False, weights, False, padding_idx
        )

    assert torch.autograd.gradcheck(bag, (leaf(torch.randn(5, 3), FP64), weights))


def test_gradcheck_of_embedding_to_second_order():
    arguments = torch.tensor([[0, 2], [2, 4]]), leaf(torch.randn(5, 3), FP64)
    assert torch.autograd.gradcheck(
        ours.embedding, arguments, check_batched_grad=True, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(ours.embedding, arguments)


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, float("inf")])
@pytest.mark.parametrize("name", ["embedding", "embedding_bag"])
@pytest.mark.parametrize("transposed", [False, True])
def test_max_norm_shrinks_the_rows_in_place(norm_type, name, transposed):
    indices, table = torch.tensor([[0, 3], [3, 4]]), 2 * torch.randn(6, 6)
    tables = [leaf(table.T if transposed else table) for _ in range(2)]
    outputs = [
        getattr(library, name)(indices, own, max_norm=1.0, norm_type=norm_type)
        for library, own in zip((ours, pytorch), tables, strict=True)
    ]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*tables)
    assert tables[0]._version > 0


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def test_nested_input():
    table = leaf(torch.tensor([[1.0], [2], [4], [8]]), BF16)
    indices, weights = jagged([0, 1, 1], [3]), jagged([1.0, 2, 3], [4.0])
    output = ours.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    assert output.tolist() == [[11], [32]]

    rows = ours.embedding(indices, table)
    assert rows.shape == (*indices.shape, 1)
    assert [part.flatten().tolist() for part in rows.unbind()] == [[1, 2, 2], [8]]
    (rows.values().sum() + output.sum()).backward()
    assert table.grad.flatten().tolist() == [2, 7, 0, 5]

    with pytest.raises(ValueError, match="must be nested"):
        ours.embedding_bag(indices, table, mode="sum", per_sample_weights=torch.ones(4))


def test_nested_input_with_holes():
    padded = torch.tensor([[0, 1, 3], [2, 3, 3]])
    indices = torch.nested.narrow(padded, 1, 0, torch.tensor([2, 1]), layout=torch.jagged)
    table = torch.tensor([[1.0], [2], [4], [8]])
    assert ours.embedding_bag(indices, table, mode="sum").tolist() == [[3], [4]]


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8])
def test_small_index_types(dtype):
    indices, table = torch.tensor([[1, 127]]), torch.randn(128, 2)
    assert_same(ours.embedding_bag(indices.to(dtype), table), ours.embedding_bag(indices, table))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize(("rows", "width"), [(5, 2), (5, 0), (0, 2)])
def test_empty_shapes(mode, shape, rows, width):
    table = leaf(torch.ones(rows, width))
    output = ours.embedding_bag(torch.zeros(shape, dtype=int), table, mode=mode)
    output.sum().backward()
    assert_same(output, torch.zeros(shape[0], width))
    assert_same(table.grad, torch.zeros(rows, width))


INDICES, STARTS, TABLE = torch.tensor([0, 1]), torch.tensor([0]), torch.ones(5, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.tensor([0, 5])}, r"indices\[1\] = 5"),
        ({"input": INDICES.float()}, "indices has type Float"),
        ({"input": INDICES.view(1, 1, 2)}, "input has 3 dimensions"),
        ({"input": INDICES.view(1, 2)}, "offsets must be None"),
        ({"offsets": None}, "offsets = None"),
        ({"offsets": STARTS[None]}, "offsets has 2 dimensions"),
        ({"offsets": torch.tensor([1])}, r"\[0\] = 1"),
        ({"offsets": torch.tensor([0, 3])}, r"\[1\] = 3"),
        ({"offsets": STARTS[:0], "include_last_offset": True}, "offsets"),
        ({"weight": TABLE[0]}, "weight has 1 dimensions"),
        ({"weight": TABLE[None]}, "weight has 3 dimensions"),
        ({"mode": "median"}, "mode = 'median'"),
        ({"mode": "max", "sparse": True}, "neither sparse"),
        ({"mode": "max", "scale_grad_by_freq": True}, "nor scale_grad_by_freq"),
        ({"padding_idx": 5}, "padding_idx = 5"),
        ({"padding_idx": -6}, "padding_idx = -6"),
        ({"per_sample_weights": torch.ones(2)}, "only supported for mode='sum'"),
        ({"per_sample_weights": torch.ones(3), "mode": "sum"}, r"has shape \[3\]"),
        ({"per_sample_weights": INDICES, "mode": "sum"}, "per_sample_weights has type Long"),
    ],
)
def test_bad_bags_raise_pytorchs_type_with_our_message(changes, message):
    arguments = {"input": INDICES, "weight": TABLE, "offsets": STARTS} | changes
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        pytorch.embedding_bag(**arguments)
    with pytest.raises(theirs.type, match=message):
        ours.embedding_bag(**arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.tensor([-1])}, r"indices\[0\] = -1"),
        ({"input": INDICES.float()}, "indices has type Float"),
        ({"weight": TABLE[0]}, "weight has 1 dimensions"),
        ({"padding_idx": 5}, "padding_idx = 5"),
    ],
)
def test_bad_embeddings_raise_pytorchs_type_with_our_message(changes, message):
    arguments = {"input": INDICES, "weight": TABLE} | changes
    with pytest.raises((IndexError, AssertionError, RuntimeError)) as theirs:
        pytorch.embedding(**arguments)
    with pytest.raises(theirs.type, match=message):
        ours.embedding(**arguments)


@pytest.mark.parametrize("table", [TABLE.long(), TABLE.cfloat(), torch.ones(2, 65_537)])
def test_tables_beyond_the_kernels_go_to_pytorch(table):
    assert_same(ours.embedding(INDICES, table), table[INDICES])


def test_bags_beyond_the_kernels_go_to_pytorch():
    assert_same(ours.embedding_bag(INDICES, torch.ones(2, 65_537), STARTS), torch.ones(1, 65_537))


def test_indices_changed_before_backward_are_noticed():
    indices = INDICES.clone()
    output = ours.embedding_bag(indices, leaf(TABLE), STARTS)
    indices.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_output_may_be_changed_in_place():
    table = leaf(TABLE)
    for output in ours.embedding(INDICES[None], table), ours.embedding_bag(INDICES[None], table):
        output.mul_(2).sum().backward()
    assert table.grad[:, 0].tolist() == [3, 3, 0, 0, 0]


def test_version_is_the_packages():
    from importlib.metadata import version

    assert bagjit.__version__ == version("bagjit")
