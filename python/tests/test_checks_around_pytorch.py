"""Bags keep their rules where PyTorch's operators or its compiler run the call."""

import pytest
import torch
from support import assert_same
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection


def powers(**options):
    return nn.EmbeddingBag.from_pretrained(2.0 ** torch.arange(5.0)[:, None], mode="sum", **options)


def handed_back(indices, offsets, **options):
    """Under `torch.func`, PyTorch's own operator runs the call."""

    def pool(table):
        output = bagjit.functional.embedding_bag(indices, table, offsets, **options)
        return output.sum(), output

    return torch.func.grad(pool, has_aux=True)(powers().weight.detach())


@pytest.mark.parametrize(("mode", "expected"), [("sum", 3), ("mean", 1.5), ("max", 2)])
def test_pytorch_is_handed_no_lookup_past_the_last_offset(mode, expected):
    given = torch.arange(4), torch.tensor([0, 2])
    gradient, output = handed_back(*given, mode=mode, include_last_offset=True)
    assert output.tolist() == [[expected]]
    assert not gradient[2:].any()


def test_pytorch_is_handed_no_lookup_without_a_bag():
    no_bags = torch.tensor([], dtype=torch.int64)
    assert handed_back(torch.tensor([1, 2]), no_bags, mode="max")[1].shape == (0, 1)


def test_pytorch_is_handed_no_offsets_that_decrease():
    with pytest.raises(RuntimeError, match="offsets: must start at 0, never decrease"):
        handed_back(torch.arange(4), torch.tensor([0, 3, 1]), mode="sum")


CAPTURES = {
    "trace": torch.jit.trace,
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_collection_with_a_hook_refuses_bad_offsets(capture):
    model = EmbeddingBagCollection([powers(), powers()])
    model.tables[0].register_forward_hook(lambda module, inputs, output: -output)
    example = torch.arange(4), torch.tensor([0, 1, 4])
    captured = CAPTURES[capture](model, example)
    assert captured(*example).tolist() == [[-1, 14]]
    for offsets in [1, 2, 4], [0, 1, 5], [0, 3, 1]:
        with pytest.raises((RuntimeError, IndexError)):
            captured(example[0], torch.tensor(offsets))


def test_a_compiled_collection_shrinks_no_row_before_a_bad_index():
    model = EmbeddingBagCollection([powers(max_norm=1.0), powers()])
    before = model.tables[0].weight.clone()
    with pytest.raises(IndexError):
        CAPTURES["compile"](model, None)(torch.tensor([4, 9]), torch.tensor([0, 1, 2]))
    assert_same(model.tables[0].weight, before)
