"""A collection keeps the names of its tables and features."""

import copy
import pickle

import pytest
import torch
from support import assert_same

import bagjit
from bagjit.nn import EmbeddingBagCollection

FEATURES = {"seen": "films", "user": "users", "film": 0}
INDICES = {
    "film": torch.tensor([3, 4]),
    "seen": torch.tensor([1, 2, 9]),
    "user": torch.tensor([[0], [6]]),
}
LENGTHS = {"seen": torch.tensor([1, 2])}


def named():
    tables = {"films": torch.nn.EmbeddingBag(10, 32), "users": torch.nn.EmbeddingBag(7, 16)}
    return EmbeddingBagCollection(tables, FEATURES)


def expected(tables):
    films, users = tables
    seen = films(INDICES["seen"], torch.tensor([0, 1]))
    return torch.cat([seen, users(INDICES["user"]), films(INDICES["film"][:, None])], 1)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        bagjit.convert,
        lambda model: bagjit.distributed.shard(model),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
)
def test_names_and_outputs_stay(change):
    model = named()
    output, changed = expected(model.tables), change(model)
    assert_same(changed(INDICES, lengths=LENGTHS), output)
    own = getattr(changed, "_orig_mod", changed)
    assert list(own.state_dict()) == ["tables.films.weight", "tables.users.weight"]
    assert own.feature_names == ("seen", "user", "film")
    assert own.tables["users"] is own.tables[1] is own.tables[-1] is own.tables.users


def test_quantized_and_saved_by_name(tmp_path):
    model = bagjit.quantize(named(), {"films": "int4", "users": "int8"})
    assert_same(model(INDICES, lengths=LENGTHS), expected(model.tables))
    bagjit.serving.save(tmp_path / "model", model)
    loaded = bagjit.serving.load(tmp_path / "model")
    assert loaded.feature_names == model.feature_names
    assert loaded.table_names == ("tables.films", "tables.users")
    assert_same(loaded(INDICES, lengths=LENGTHS), expected(model.tables))


def test_features_are_named_after_their_tables_by_default():
    tables = torch.nn.ModuleDict({"b": torch.nn.Embedding(3, 2), "a": torch.nn.Embedding(3, 2)})
    assert EmbeddingBagCollection(tables).feature_names == ("b", "a")
    assert EmbeddingBagCollection(tables, ["a", "a"]).features == (1, 1)


def test_refusals():
    model, table = named(), torch.nn.Embedding(3, 2)
    with pytest.raises(ValueError, match="lacks the feature 'seen'"):
        model({"film": INDICES["film"], "user": INDICES["user"]})
    with pytest.raises(ValueError, match="lengths has the key 'sen'"):
        model(INDICES, lengths={"sen": LENGTHS["seen"]})
    with pytest.raises(TypeError, match="lengths is a list"):
        model(INDICES, lengths=[LENGTHS["seen"], None, None])
    with pytest.raises(TypeError, match="have no names"):
        EmbeddingBagCollection([table])(INDICES)
    with pytest.raises(TypeError, match="not added or removed"):
        model.tables.append(table)
    with pytest.raises(ValueError, match=r"features\['x'\] = 'b'"):
        EmbeddingBagCollection({"a": table}, {"x": "b"})
    for name in "a.b", "training", 1:
        with pytest.raises(ValueError, match="tables has the key"):
            EmbeddingBagCollection({name: table})
