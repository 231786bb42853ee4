"""Ranks export the bytes that one process would."""

import copy
import os
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn

import bagjit
from bagjit import serving
from bagjit.distributed import Placement, _export
from bagjit.nn import DynamicEmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag

PLACES = {
    "large": Placement("row_wise", (2, 0, 1)),
    "capped": Placement("row_wise", (1, 2)),
    "copied": Placement("replicated"),
    "packed": Placement("row_wise"),
    "mapped": Placement("table_wise", (2,)),
    "hashed": Placement("table_wise", (1,)),
}
LARGE = 36_000  # so that it is read in several pieces


def build():
    torch.manual_seed(0)
    tables = {
        "large": nn.EmbeddingBag(LARGE, 32, mode="sum", padding_idx=LARGE - 1),
        "capped": nn.EmbeddingBag(40, 32, mode="max", max_norm=2).requires_grad_(False),
        "copied": nn.EmbeddingBag(40, 32, include_last_offset=True).requires_grad_(False),
        "packed": QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(40, 32), "fp8_e4m3"),
        "mapped": DynamicEmbeddingBag(30, 32, mode="sum", padding_idx=3, seed=1),
        "hashed": DynamicEmbeddingBag(30, 32, mode="sum", hashed=True, seed=2),
    }
    return nn.ModuleDict({"lookups": EmbeddingBagCollection(tables), "whole": nn.Embedding(5, 32)})


def in_int4(name, table):
    return None if name.endswith("packed") else "int4"


def train(model, step):
    optimizer = bagjit.optim.SGD(model["lookups"].parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(3 * step + dist.get_rank())
    ids = torch.randint(40, (4, 6), generator=generator)
    ids[:, 0] *= LARGE // 40
    model["lookups"](ids).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def _export_both(folder, format):
    plain = build()
    sharded = bagjit.distributed.shard(copy.deepcopy(plain), overrides=PLACES)
    own = folder / f"plain-{dist.get_rank()}"
    one, many = serving.Exporter(plain, format), serving.Exporter(sharded, format)
    for step in range(3):
        train(sharded, step)
        bagjit.distributed.save(folder / "checkpoints", sharded)
        bagjit.distributed.load(folder / "checkpoints", plain)
        extra = {"attachments": {"step": bytes([step])}}
        paths = Path(f"{own}-{step}"), folder / f"sharded-{step}"
        if step == 0:
            one.save(paths[0], **extra)
            many.save(paths[1], **extra)
        else:
            assert many.save_delta(paths[1], **extra) == one.save_delta(paths[0], **extra) > 0
        assert many.version == one.version
        assert paths[1].read_bytes() == paths[0].read_bytes()
    loaded = serving.load(folder / "sharded-0", [folder / "sharded-1", folder / "sharded-2"])
    assert loaded.version == serving.save(folder / "fresh", sharded, format, **extra)


def _in_each_format(folder):
    for name, format in {"floats": None, "int4": in_int4}.items():
        (folder / name).mkdir(exist_ok=True)
        _export_both(folder / name, format)


def _errors_reach_every_rank(folder):
    model = bagjit.distributed.shard(build(), overrides=PLACES)
    path = Path(folder, "kept")
    version = serving.save(path, model)
    with pytest.raises(OSError, match="rank 0"):
        serving.save(Path(folder, "missing", "model"), model)
    if dist.get_rank() == 1:
        model["lookups"].tables["large"].weight.detach()[0] = torch.nan
    with pytest.raises(ValueError, match=r"large.*row 24000.*NaN"):
        serving.save(path, model)
    with pytest.raises(ValueError, match="ranks 0 and 2 would save different"):
        serving.save(path, model, leave_out=["large"] * (dist.get_rank() == 2))
    assert serving.load(path).version == version


def test_three_ranks(tmp_path):
    ranks.run_each(3, {_in_each_format: [tmp_path], _errors_reach_every_rank: [tmp_path]})


def _die_at_the_last_table(path):
    model = bagjit.distributed.shard(build(), overrides=PLACES)
    if dist.get_rank() == 1:
        served_rows, last = _export._served_rows, model["lookups"].tables["hashed"]
        _export._served_rows = lambda *a: os._exit(9) if a[0] is last else served_rows(*a)
    serving.save(path, model)


def test_a_rank_that_dies_leaves_the_earlier_file(tmp_path):
    serving.save(path := tmp_path / "model", nn.Embedding(3, 2))
    earlier = path.read_bytes()
    outcomes = ranks.outcomes(3, _die_at_the_last_table, path)
    assert [how for how, _ in outcomes] == ["raised", "died", "raised"]
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]
