"""A large table on the meta device is drawn in blocks, or refused where that would change it."""

import functools

import pytest
import torch
from torch.nn import init
from torchrec_cases import torchrec

from bagjit.distributed import shard

LARGE = 2**16 + 1  # rows of width 16, in two blocks


def drawn(init_fn, rows=LARGE):
    config = torchrec.EmbeddingBagConfig(rows, 16, "t", feature_names=["a"], init_fn=init_fn)
    model = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    return shard(model).embedding_bags["t"].weight.detach()


def with_first_row_of_zeros(weight):
    weight.data.normal_()
    weight.data[0] = 0


def with_first_column_of_zeros(weight):
    weight.normal_()[:, 0] = 0


@pytest.mark.parametrize(
    "init_fn",
    [
        init.xavier_uniform_,
        init.xavier_normal_,
        init.orthogonal_,
        functools.partial(init.kaiming_normal_, mode="fan_out"),
        lambda weight: weight.normal_(std=len(weight) ** -0.5),
        with_first_row_of_zeros,
    ],
)
def test_one_that_depends_on_the_rows_is_refused_past_one_block(init_fn):
    with pytest.raises(ValueError, match=r"embedding_bags\.t is drawn 65536 rows at a time"):
        drawn(init_fn)
    whole = torch.empty(1000, 16)
    init_fn(whole)
    assert drawn(init_fn, 1000).std().item() == pytest.approx(whole.std().item(), rel=0.05)


@pytest.mark.parametrize(
    "init_fn",
    [
        init.kaiming_uniform_,
        init.trunc_normal_,
        functools.partial(init.trunc_normal_, std=0.02),
        functools.partial(init.uniform_, a=-0.1, b=0.1),
        lambda weight: weight.copy_(torch.randn(weight.shape) / weight.shape[1] ** 0.5),
        with_first_column_of_zeros,
    ],
)
def test_any_other_is_drawn_as_on_the_whole_table(init_fn):
    whole = torch.empty(LARGE, 16)
    init_fn(whole)
    assert drawn(init_fn).std().item() == pytest.approx(whole.std().item(), rel=0.01)
