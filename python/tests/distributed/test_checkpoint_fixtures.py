"""Checkpoints of 0.2.0 and 0.3.0, with each kind of table and state, resume with the same bits."""

import json
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from workloads import shard, single

import bagjit
from bagjit.distributed import _checkpoint, load, save

FIXTURE = Path(__file__).parent / "checkpoint_v2_every_table"
OF_0_3_0 = FIXTURE.with_name("checkpoint_v0_3_0")  # with its OUTPUTS in outputs.json
SHARDINGS = "row_wise", "table_wise", "row_wise", "row_wise"
OUTPUTS = [
    [
        8.237460136413574,
        9.237460136413574,
        -0.39122843742370605,
        -0.3986549973487854,
        9.0,
        10.0,
        4.042892932891846,
        4.542892932891846,
    ],
    [
        -0.356186181306839,
        0.6438137888908386,
        0.0,
        0.0,
        1.0,
        2.0,
        -0.14011947810649872,
        0.3598804771900177,
    ],
    [
        7.828798294067383,
        8.828798294067383,
        -0.9054574370384216,
        1.1551851034164429,
        9.0,
        10.0,
        3.859880208969116,
        4.359880447387695,
    ],
    [
        -0.7918707728385925,
        0.20812919735908508,
        0.0,
        0.0,
        1.0,
        2.0,
        -0.3067861497402191,
        0.1932138204574585,
    ],
]


def build(seed, sharded):
    weight = torch.arange(1.0, 11).view(5, 2) * (1 + seed)
    first, second, third = (
        torch.nn.EmbeddingBag.from_pretrained(weight.clone(), freeze=False) for _ in range(3)
    )
    model = single(
        first,
        bagjit.nn.DynamicEmbeddingBag(3, 2, seed=1, admit_after=2),
        bagjit.nn.QuantizedEmbeddingBag.from_float(second, "fp8_e4m3"),
        third,
    )
    model = shard(model, SHARDINGS) if sharded else model
    weights = [table.weight for table in model.tables]
    return model, [bagjit.optim.Adam(weights[:2], lr=0.5), bagjit.optim.FTRL(weights[3:], lr=0.5)]


def step(model, optimizers, number):
    """Rank 0 brings the only sample, so that any number of ranks takes the same step."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    row = 4 * (number % 2)
    output = model(torch.tensor([[row, 2**40 + number // 2 % 4, row, row]])[: int(rank == 0)])
    (size * output.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return output.flatten().tolist()


def write_fixture(path):
    """How it was made. Rank 0 returned OUTPUTS."""
    parts = build(0, sharded=True)
    for number in range(5):
        step(*parts, number)
    save(path, *parts)
    return [step(*parts, number) for number in range(5, 9)]


def resume(sharded, path=FIXTURE):
    parts = build(1, sharded)
    load(path, *parts)
    return [step(*parts, number) for number in range(5, 9)]


@pytest.mark.parametrize("staged_bytes", [1 << 20, 0])
def test_in_one_process(monkeypatch, staged_bytes):
    monkeypatch.setattr(_checkpoint, "STAGED_BYTES", staged_bytes)
    assert resume(sharded=False) == OUTPUTS


def test_on_three_ranks():
    assert ranks.run(3, resume, True)[0] == OUTPUTS


def test_that_of_0_3_0():
    assert resume(False, OF_0_3_0) == json.loads((OF_0_3_0 / "outputs.json").read_text())
