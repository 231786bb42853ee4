"""Inputs on which other libraries have gone wrong."""

import math
import mmap

import pytest
import torch
from support import BF16, FP16, FP32, MODES, assert_same, leaf

import bagjit
from bagjit.functional import embedding, embedding_bag


def powers(dtype=FP32):
    return leaf(torch.tensor([[1.0], [2], [4], [8], [16]]), dtype)


def pooled(values, dtype, mode, **options):
    table = torch.tensor([*values, 0], dtype=dtype)[:, None]
    return embedding_bag(torch.arange(len(values))[None], table, mode=mode, **options)[0, 0]


def bits(tensor):
    return tensor.view(torch.uint16).item()


def through_fp32_to_bf16(pattern):
    table = torch.tensor([[pattern]], dtype=torch.int32).view(FP32)
    bag = bagjit.nn.EmbeddingBag.from_pretrained(table, mode="sum")
    collection = bagjit.nn.EmbeddingBagCollection([bag], output_dtype=BF16)
    return collection(torch.tensor([0]), torch.tensor([0, 1]))


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, 9984), (FP16, 10000)])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("function", [embedding, embedding_bag])
def test_hot_row_gradient_is_summed_in_fp32(dtype, expected, sparse, function):
    table = powers(dtype)
    function(torch.zeros(10_000, 1, dtype=int), table, sparse=sparse).sum().backward()
    assert table.grad.to_dense().flatten().tolist() == [expected, 0, 0, 0, 0]


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_ties_round_to_even(padding_idx):
    assert bits(pooled([1, 2**-8], BF16, "sum", padding_idx=padding_idx)) == 0x3F80


@pytest.mark.parametrize("pattern", [0x7FFFFFFF, 0x7F800001])
def test_nan_stays_nan(pattern):
    assert through_fp32_to_bf16(pattern).isnan().all()


def test_subnormals_survive():
    assert bits(through_fp32_to_bf16(0x00400000)) == 0x0040


@pytest.mark.parametrize(
    ("value", "count", "dtype"), [(40_000, 2, FP16), (0.5, 70_000, FP16), (1, 257, BF16)]
)
def test_mean_of_equal_values_is_that_value(value, count, dtype):
    assert pooled([value] * count, dtype, "mean") == value


@pytest.mark.parametrize("values", [[2, math.nan], [math.nan, 2], [1, math.nan, 3]])
def test_max_notices_nan_anywhere(values):
    assert pooled(values, FP32, "max").isnan()


def test_small_steps_add_up_in_bf16():
    table = leaf(torch.ones(64, 64), BF16)
    optimizer = bagjit.optim.SGD([table], lr=2**-10)
    for _ in range(256):
        optimizer.zero_grad()
        embedding(torch.arange(64), table).sum().backward()
        optimizer.step()
    # One weight's standard deviation is 0.027, so this is five of the mean's.
    assert table.float().mean().item() == pytest.approx(0.75, abs=0.0022)


def test_stochastic_rounding_is_unrelated_across_rows_columns_steps_and_tables():
    tables = [leaf(torch.ones(64, 64), BF16) for _ in range(2)]
    optimizer = bagjit.optim.SGD(tables, lr=2**-10)
    moved = []
    for _ in range(2):
        optimizer.zero_grad()
        for table in tables:
            table.data.fill_(1)
            embedding(torch.arange(64), table).sum().backward()
        optimizer.step()
        moved.append(torch.stack([table != 1 for table in tables]))
    moved = torch.stack(moved).float()
    # Five standard deviations, of 16,384 draws at 1/4 and of 8,192 pairs at 1/16.
    assert moved.mean().item() == pytest.approx(1 / 4, abs=0.017)
    for dim in range(4):
        assert (moved * moved.roll(1, dim)).mean().item() == pytest.approx(1 / 16, abs=0.014)


@pytest.mark.parametrize(("mode", "expected"), [("sum", 3), ("mean", 1.5), ("max", 2)])
def test_quantized_tables_obey_their_mode(mode, expected):
    bag = torch.nn.EmbeddingBag.from_pretrained(powers().expand(5, 4), mode=mode)
    output = bagjit.nn.QuantizedEmbeddingBag.from_float(bag)(torch.tensor([[0, 1]]))
    assert output.tolist() == [[expected] * 4]


@pytest.mark.parametrize(("value", "format"), [(math.nan, "int8"), (-1e5, "int4")])
def test_row_that_cannot_be_quantized_is_named(value, format):
    table = torch.zeros(5, 4)
    table[3, 1] = value
    with pytest.raises(RuntimeError, match=r"(row |\[)3\b"):
        bagjit.nn.QuantizedEmbeddingBag.from_float(
            torch.nn.EmbeddingBag.from_pretrained(table), format
        )


def test_partial_rowwise_adam_on_one_hot_row():
    table = leaf(torch.ones(2, 4))
    optimizer = bagjit.optim.PartialRowwiseAdam([table], lr=0.1)
    grad = torch.tensor([1.0, 2, 3, 4])
    (embedding(torch.zeros(100_000, dtype=int), table) * grad).sum().backward()
    optimizer.step()
    expected = 1 - 0.1 * grad / grad.square().mean().sqrt()
    torch.testing.assert_close(table.detach(), torch.stack([expected, torch.ones(4)]))


def test_decreasing_offsets_are_named():
    with pytest.raises(RuntimeError, match=r"\[2\] = 1: must not be below"):
        embedding_bag(torch.arange(4), powers(), torch.tensor([0, 3, 1]))


def test_no_bags_in_max_mode():
    output = embedding_bag(torch.tensor([1, 2]), powers(), torch.tensor([], dtype=int), mode="max")
    assert output.shape == (0, 1)


@pytest.mark.parametrize(
    ("mode", "expected", "gradient"),
    [("sum", 3, [1, 1]), ("mean", 1.5, [0.5, 0.5]), ("max", 2, [0, 1])],
)
def test_lookups_past_the_last_offset_belong_to_no_bag(mode, expected, gradient):
    table = powers()
    output = embedding_bag(
        torch.arange(4), table, torch.tensor([0, 2]), mode=mode, include_last_offset=True
    )
    output.sum().backward()
    assert output.item() == expected
    assert table.grad.flatten().tolist() == [*gradient, 0, 0, 0]


@pytest.mark.parametrize("index", [5, -1, 2**32 + 1])
@pytest.mark.parametrize("mode", [*MODES, None])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_bad_index_changes_no_table(index, mode, max_norm):
    table = powers()
    function, options = (embedding_bag, {"mode": mode}) if mode else (embedding, {})
    with pytest.raises(IndexError, match=rf"indices\[1\] = {index}: must be in \[0, 5\)"):
        function(torch.tensor([[4, index]]), table, max_norm=max_norm, **options)
    assert_same(table, powers())


def test_last_row_of_a_table_of_more_than_2_to_the_31_elements():
    rows = 2**25 + 2
    no_reserve = 0x4000
    memory = mmap.mmap(-1, rows * 128, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    table = torch.frombuffer(memory, dtype=BF16).view(rows, 64).requires_grad_()
    table.data[-1] = 3
    optimizer = bagjit.optim.SGD([table], lr=1)
    output = embedding_bag(torch.tensor([[rows - 1]]), table)
    output.sum().backward()
    optimizer.step()  # a copy or a dense gradient would take 4 GiB
    assert output.tolist() == [[3] * 64]
    assert table.data[-1].tolist() == [2] * 64


def test_strided_table_at_an_odd_address():
    table = torch.frombuffer(bytearray(161), dtype=FP32, offset=1).view(5, 8)
    table.copy_(torch.arange(40.0).view(5, 8))
    narrow = table[:, :3].requires_grad_()
    optimizer = bagjit.optim.SGD([narrow], lr=1)
    output = embedding_bag(torch.tensor([[1, 4]]), narrow, mode="sum")
    output.sum().backward()
    optimizer.step()

    expected = torch.arange(40.0).view(5, 8)
    expected[[1, 4], :3] -= 1
    assert output.tolist() == [[40, 42, 44]]
    assert_same(table, expected)
