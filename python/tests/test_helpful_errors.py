"""An error names the thing at fault, and how to mend it."""

import copy
import pickle

import pytest
import torch
from support import assert_same
from torch import nn

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection

IDS = torch.tensor([1, 2])


@pytest.mark.parametrize("rule", ["Adagrad", "RowwiseAdagrad", "Adam"])
def test_a_grown_table_with_old_optimizer_state(rule):
    model = bagjit.convert(nn.Sequential(nn.Embedding(9, 8)))
    weight = model[0].weight
    optimizer = getattr(bagjit.optim, rule)(model.named_parameters())
    model(IDS).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    weight.data = torch.ones(12, 8)
    model(IDS).sum().backward()
    with pytest.raises(RuntimeError, match=r"0.weight has shape \[12, 8\].*\[9.*del optimizer"):
        optimizer.step()
    assert (weight == 1).all()
    with pytest.raises(ValueError, match="If the table was resized since"):
        getattr(bagjit.optim, rule)([weight]).load_state_dict(optimizer.state_dict())

    state = optimizer.state[weight]
    for name in state.keys() - {"step"}:
        state[name] = torch.cat([state[name], torch.zeros_like(state[name][:3])])
    optimizer.step()
    assert state["step"] == 2
    del optimizer.state[weight]
    optimizer.step()
    assert optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("wrong", [torch.Tensor.tolist, torch.Tensor.numpy])
@pytest.mark.parametrize("kind", ["plain", "dynamic", "quantized", "quantized dynamic"])
def test_input_that_is_no_tensor(kind, wrong):
    tables = nn.ModuleList([bagjit.nn.Embedding(9, 32), bagjit.nn.EmbeddingBag(9, 32, mode="sum")])
    if "dynamic" in kind:
        tables = nn.ModuleList([DynamicEmbedding(9, 32), DynamicEmbeddingBag(9, 32, mode="sum")])
    rows, bags = bagjit.quantize(tables) if "quantized" in kind else tables
    both, starts, weights = EmbeddingBagCollection([rows, bags]), IDS - 1, torch.ones(2)
    for name, call in [
        ("input", lambda: rows(wrong(IDS))),
        ("input", lambda: bags(wrong(IDS[None]))),
        ("offsets", lambda: bags(IDS, wrong(starts))),
        ("per_sample_weights", lambda: bags(IDS, starts, wrong(weights))),
        ("input", lambda: rows.dot(wrong(IDS), torch.ones(32))),
        ("query", lambda: rows.dot(IDS, wrong(torch.ones(32)))),
        ("offsets", lambda: rows.dot(IDS, torch.ones(2, 32), wrong(starts))),
        ("indices", lambda: both(IDS[None].numpy())),
        ("indices[1]", lambda: both([IDS, wrong(IDS)])),
        ("offsets[1]", lambda: both([IDS, IDS], [None, wrong(starts)])),
        ("per_sample_weights[1]", lambda: both([IDS, IDS], None, [None, wrong(weights)])),
        ("per_sample_weights", lambda: both(IDS, torch.arange(3), wrong(weights))),
    ]:
        with pytest.raises(TypeError, match=r"must be a tensor, so pass .*as_tensor") as caught:
            call()
        assert str(caught.value).split(": ")[-2].startswith(f"{name} is a ")


@pytest.mark.parametrize("switch", [bagjit.convert, bagjit.quantize])
@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_a_bad_index_names_its_table(cls, switch):
    model = nn.ModuleDict({"users": cls(30, 32), "item": nn.ModuleDict({"films": cls(9, 32)})})
    films, ids = pickle.loads(pickle.dumps(switch(model))).item.films, torch.tensor([[1, 20]])
    for call in lambda: films(ids), lambda: films.dot(ids, torch.ones(1, 32)):
        with pytest.raises(IndexError, match=r"^table 'item.films': .* 20.*9\).*more rows"):
            call()


def test_revert_leaves_no_name():
    model = nn.Sequential(nn.Embedding(3, 4), nn.EmbeddingBag(3, 4))
    before = [set(vars(table)) for table in model]
    assert [set(vars(table)) for table in bagjit.revert(bagjit.convert(model))] == before


def named_collection(kind):
    first = {
        "dynamic": DynamicEmbeddingBag(4, 8, mode="sum"),
        "max_norm": nn.EmbeddingBag(9, 8, mode="sum", max_norm=0.1),
    }.get(kind, nn.EmbeddingBag(9, 8, mode="sum"))
    tables = {"users": first, "films": nn.EmbeddingBag(5, 8, mode="sum")}
    return EmbeddingBagCollection(tables, {"user": "users", "seen": "films", "film": "films"})


@pytest.mark.parametrize("kind", ["plain", "dynamic", "max_norm", "hooked"])
@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"indices": torch.tensor([1, 7])}, IndexError, r"indices\[1\] = 7: must be in \[0, 5\)"),
        ({"indices": torch.ones(2)}, RuntimeError, "integers"),
        ({"indices": [1, 2]}, TypeError, "indices is a list"),
        ({"indices": IDS[None, None]}, ValueError, "indices has 3 dimensions"),
        ({"indices": IDS[:1]}, ValueError, "has 1 bags: must have 2, as feature 'user' has"),
        ({"offsets": torch.tensor([0, 3])}, RuntimeError, "offsets: its bags must"),
        ({"lengths": torch.tensor([3, -1])}, RuntimeError, "lengths: its bags must"),
        ({"per_sample_weights": torch.ones(3)}, ValueError, "per_sample_weights has shape"),
        ({"per_sample_weights": IDS}, RuntimeError, "float"),
        ({"shared": True}, ValueError, "shared is True, and its feature has 2 bags"),
        ({"shared": IDS}, IndexError, r"shared\[1\] = 2"),
        ({"shared": IDS[:1]}, ValueError, "has 1 choices: must have 2"),
    ],
)
def test_a_collection_names_the_feature_and_changes_nothing(arrays, error, message, kind):
    model, calls = named_collection(kind), []
    if kind == "hooked":
        model.tables["users"].register_forward_hook(lambda *_: calls.append(1))
    before = copy.deepcopy(model.state_dict())
    given = {name: {"film": own} for name, own in arrays.items()}
    given["indices"] = dict.fromkeys(model.feature_names, IDS) | given.get("indices", {})
    with pytest.raises(error, match=f"^feature 'film'.*{message}"):
        model(**given)
    assert not calls
    for name, tensor in model.state_dict().items():
        assert_same(tensor, before[name])


def test_a_feature_is_named_in_every_layout():
    model, ids = named_collection("dynamic"), torch.tensor([[10**12, 7, 1]])
    with pytest.raises(IndexError, match=r"^feature 'seen'.* 7"):
        model(ids)
    with pytest.raises(IndexError, match=r"^feature 'seen'.* 7"):
        model(ids[0], torch.arange(4))
    with pytest.raises(RuntimeError, match=r"^feature 'seen': lengths"):
        model(IDS, lengths=torch.tensor([1, -1, 1]))
    with pytest.raises(RuntimeError, match=r"^feature 'user': the step has 5 distinct ids"):
        model([torch.arange(5)[None], IDS[:1], IDS[:1]])
    assert not len(model.tables["users"].id_map.ids())


def test_a_skipped_index_is_not_blamed_for_another_fault():
    model = named_collection("plain")
    model.skip_bad_indices = True
    with pytest.raises(ValueError, match=r"^feature 'film' has 1 bags"):
        model([IDS * 100, IDS, IDS[:1]])


def test_a_sharded_collection_names_the_feature():
    model = bagjit.distributed.shard(named_collection("plain"))
    with pytest.raises(IndexError, match=r"feature 'film': indices\[1\] = 6"):
        model({"user": IDS, "seen": IDS, "film": IDS * 3})
