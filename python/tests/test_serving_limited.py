"""A model under a memory limit gives the bits of one that is loaded whole."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from bagjit import nn, serving

ROWS, WIDTH, LIMIT = 3000, 32, 330_000
RANKER = Path(__file__).parents[2] / "test/fixtures/models/ranker.safetensors"


def collection(dtype=torch.float32):
    torch.manual_seed(0)
    users = nn.DynamicEmbeddingBag(ROWS, WIDTH, mode="sum", dtype=dtype)
    users(torch.arange(ROWS - 500)[None])
    tables = {
        "films": nn.EmbeddingBag(ROWS, WIDTH, mode="sum", dtype=dtype, include_last_offset=True),
        "tags": nn.EmbeddingBag(ROWS, WIDTH, mode="mean", padding_idx=3, dtype=dtype),
        "words": nn.Embedding(ROWS, WIDTH, dtype=dtype),
        "users": users,
    }
    return nn.EmbeddingBagCollection(tables).eval()


def calls():
    torch.manual_seed(1)
    lengths = torch.randint(4, (4 * 50,))
    flat = torch.randint(ROWS, (int(lengths.sum()),))
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    own = [torch.randint(ROWS, (6, 3)) for _ in range(4)]
    yield (flat,), {"lengths": lengths}
    yield (flat.int(), offsets.int(), torch.rand(len(flat))), {}
    yield (torch.randint(ROWS, (9, 4)),), {}
    yield (torch.empty(0, 4, dtype=torch.int64),), {}
    yield (own,), {"per_sample_weights": [torch.rand(6, 3).half(), None, None, None]}
    yield (dict(zip(("films", "tags", "words", "users"), own, strict=True)),), {}
    yield ([flat[:5]] * 4, [torch.tensor([0, 2, 5]), *[torch.tensor([0, 4])] * 3]), {}
    yield (
        ([own[0][:1], *own[1:]],),
        {"shared": [True, torch.tensor([5, 0, 0, 1, 2, 2]), None, None]},
    )
    yield (flat,), {"lengths": lengths, "shared": torch.randint(50, (4, 7))}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "int8")]
)
def test_every_layout_and_scores_have_the_same_bits_after_updates(tmp_path, dtype, format):
    model = collection(dtype)
    exporter = serving.Exporter(model, format=format)
    exporter.save(tmp_path / "base", attachments={"mlp": b"first"})
    with torch.no_grad():
        model.tables["films"].weight[::50] += 1
    exporter.save_delta(tmp_path / "delta", attachments={"mlp": b"second"})
    limited = serving.load(tmp_path / "base", memory_limit=LIMIT)
    assert limited.attachments == {"mlp": b"first"}
    limited.update(tmp_path / "delta")
    with pytest.raises(serving.AlreadyApplied):
        limited.update(tmp_path / "delta")
    whole = serving.load(tmp_path / "base", [tmp_path / "delta"])
    assert (limited.version, limited.attachments) == (whole.version, whole.attachments)
    assert limited.features() == whole.features()
    for arguments, keywords in calls():
        assert_same(limited(*arguments, **keywords), whole(*arguments, **keywords))
    query, items = torch.rand(3, WIDTH).to(dtype), torch.randint(ROWS, (3, 20))
    for f, name in enumerate(whole.feature_names):
        table = whole.tables[whole.features[f]]
        starts = torch.tensor([0, 7, 30, 60][: 4 if name == "films" else 3])
        for given in (items, query), (items.flatten(), query, starts), (None, query):
            if name != "users" or given[0] is not None:
                assert_same(limited.dot(name, *given), table.dot(*given))
    counts = limited.cache_counts()
    assert min(counts.hits, counts.misses, counts.bytes_read, counts.changed_share) > 0


def test_sequences_position_weights_and_deltas_at_loading():
    deltas = [RANKER.with_name("ranker_delta.safetensors")]
    limited, whole = serving.load(RANKER, deltas, memory_limit=10**6), serving.load(RANKER, deltas)
    indices = [torch.tensor([[2, 3, 4], [0, 1, 1]]), *[torch.tensor([[70, -9], [5, 70]])] * 2]
    limited.prefetch(indices)
    assert_same(limited(indices), whole(indices))
    pooled, sequences = limited([indices[0][:1], *indices[1:]], shared=[True, None, None])
    assert_same((pooled, sequences), whole([indices[0][[0, 0]], *indices[1:]]))


@pytest.mark.parametrize("words", ["fp32", "bf16"])
def test_narrow_tables_give_a_whole_models_types_and_take_fp32_queries(tmp_path, words):
    path, formats = tmp_path / "model", lambda name, _: words if "words" in name else "bf16"
    serving.save(path, collection(), formats, sequences=["words"])
    limited, whole = serving.load(path, memory_limit=LIMIT), serving.load(path)
    indices, query = torch.randint(ROWS, (6, 9)), torch.rand(6, WIDTH)
    assert_same(limited([indices] * 4), whole([indices] * 4))
    assert_same(limited.dot("films", indices, query), whole.tables[0].dot(indices, query))


def test_a_model_in_which_no_feature_pools(tmp_path):
    serving.save(tmp_path / "model", torch.nn.Embedding(ROWS, WIDTH))
    limited = serving.load(tmp_path / "model", memory_limit=50_000)
    indices = torch.randint(ROWS, (20, 1))
    limited.prefetch(indices)
    assert limited.cache_counts() == (0, 0, 0, 0)
    assert_same(limited(indices), serving.load(tmp_path / "model")(indices))
    compiled = torch.compile(lambda given: limited(given) + 1, backend="eager")
    assert_same(compiled(indices), limited(indices) + 1)
    with pytest.raises(ValueError, match="one index of its own"):
        limited([indices.view(10, 2)])


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    path = tmp_path / "model"
    serving.save(path, collection())
    limited, indices = serving.load(path, memory_limit=LIMIT), torch.zeros(1, 4, dtype=torch.int64)
    for error, phrase, call in [
        (
            MemoryError,
            "memory_limit = 1000: must be",
            lambda: serving.load(path, memory_limit=1000),
        ),
        (ValueError, "memory_limit = 0", lambda: serving.load(path, memory_limit=0)),
        (ValueError, "mapped", lambda: serving.load(path, memory_limit=LIMIT, huge_pages=False)),
        (ValueError, "header", lambda: serving.load(__file__, memory_limit=LIMIT)),
        (TypeError, "memory_limit", lambda: pickle.dumps(limited)),
        (TypeError, "memory_limit", lambda: copy.deepcopy(limited)),
        (RuntimeError, "memory_limit", lambda: torch.export.export(limited, (indices,))),
        (ValueError, "memory_limit", lambda: serving.save(tmp_path / "again", limited)),
        (RuntimeError, "output_dtype", limited.float().cpu().half),
        (IndexError, "tags", lambda: limited(torch.tensor([[0, ROWS, 0, 0]]))),
        (RuntimeError, "integers", lambda: limited(indices.float())),
        (TypeError, "output_dtype", lambda: limited(indices, None, torch.ones(1, 4).double())),
    ]:
        with pytest.raises(error, match=phrase):
            call()
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ValueError, match="overwritten"):
        limited(indices + 1000)
