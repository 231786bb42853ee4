"""A dynamic table's ids stay with its rows, however its state is saved, loaded or copied."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import TESTS, assert_same
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag

IDS = torch.arange(12) * 0x0123_4567_89AB_CDEF % 2**61


def train(table, *batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(table.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        table(IDS[list(batch)]).sin().sum().backward()
        optimizer.step()
    return table


def outputs(table):
    was_training = table.training
    try:
        return table.eval()(IDS).detach()
    finally:
        table.train(was_training)


def test_a_state_dict_follows_the_ids_as_it_follows_the_rows():
    table = train(DynamicEmbedding(3, 4), [0, 1, 2])
    best = table.state_dict()
    expected = outputs(train(table, [3, 4], [0]))
    other = DynamicEmbedding(3, 4)
    for each in table, other:
        each.load_state_dict(best)
        assert_same(outputs(each), expected)
    assert_same(*(outputs(train(each, [5], [6])) for each in (table, other)))


def test_a_state_dict_follows_a_load_and_a_reset():
    table, other = DynamicEmbedding(3, 4), train(DynamicEmbedding(3, 4), [0])
    state = table.state_dict()
    table.load_state_dict(other.state_dict())
    assert_same(state, other.state_dict())
    table.reset_parameters()
    other.load_state_dict(state)
    assert len(other.id_map.ids()) == 0


@pytest.mark.parametrize("loader", ["dcp", "data"])
@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_loader_may_fill_the_state_in_place(loader, quantizes, tmp_path):
    source, target = train(DynamicEmbedding(3, 4), [0, 1]), train(DynamicEmbedding(3, 4), [4, 5])
    if quantizes:
        source, target = bagjit.quantize(source, "int8"), bagjit.quantize(target, "int8")
    if loader == "dcp":
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        dcp.load(target.state_dict(), checkpoint_id=tmp_path)
    else:
        for key, tensor in target.state_dict().items():
            tensor.data.copy_(source.state_dict()[key])
    assert_same(outputs(target), outputs(source))
    if not quantizes:
        assert_same(*(outputs(train(each, [7, 8])) for each in (source, target)))


def test_a_state_of_version_1_may_be_filled_in_place():
    saved = torch.load(TESTS / "fixtures/dynamic_v1.pt", weights_only=False)
    table = DynamicEmbeddingBag(4, 2, mode="sum", admit_after=2, padding_idx=-1)
    for key, tensor in table.state_dict().items():
        tensor.copy_(saved["state"][key])
    assert_same(table(saved["next_ids"]).detach(), saved["next_output"])


def test_the_saved_forms_of_version_2_go_on_as_they_would_have():
    saved = torch.load(TESTS / "fixtures/dynamic_v2.pt", weights_only=False)
    rebuilt = DynamicEmbeddingBag(4, 2, mode="sum", admit_after=2, padding_idx=-1)
    rebuilt.load_state_dict(saved["state"])
    for table in rebuilt, saved["module"]:
        assert_same(table(saved["next_ids"]).detach(), saved["next_output"])
        assert_same(table.id_map.ids(), saved["next_map"])


def test_an_assigned_state_shares_the_ids_as_it_shares_the_rows():
    source, target = train(DynamicEmbedding(2, 4), [0, 1]), DynamicEmbedding(2, 4, device="meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same(outputs(train(source, [2])), outputs(target))


@pytest.mark.parametrize(
    "remake",
    [
        lambda table: table,
        lambda table: table.double().float(),
        lambda table: table.type(torch.float32),
        lambda table: pickle.loads(pickle.dumps(table)),
    ],
)
@pytest.mark.parametrize("decay", [0, 0.5])
def test_an_averaged_model_averages_what_each_id_read(remake, decay):
    table = remake(DynamicEmbedding(8, 4))
    averaged, expected = AveragedModel(table, multi_avg_fn=get_ema_multi_avg_fn(decay)), None
    for batch in [0, 1], [1, 2], [3]:
        averaged.update_parameters(train(table, batch))
        expected = outputs(table) if expected is None else expected.lerp(outputs(table), 1 - decay)
    torch.testing.assert_close(outputs(averaged), expected)


@pytest.mark.parametrize(
    ("use_buffers", "message"), [(False, "average of two ids"), (True, "overwritten in place")]
)
def test_an_average_of_different_ids_is_refused(use_buffers, message):
    table = DynamicEmbedding(4 if use_buffers else 2, 4)
    averaged = AveragedModel(table, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    for batch in [0, 1], [2, 3]:
        averaged.update_parameters(train(table, batch))
    for use in lambda: outputs(averaged), averaged.state_dict:
        with pytest.raises(RuntimeError, match=message):
            use()
    averaged.module.load_state_dict(table.state_dict())
    assert_same(outputs(averaged), outputs(table))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("id_map"), "both or neither"),
        (lambda state: state.pop("weight"), "both or neither"),
        (lambda state: state["id_map"][10].add_(1), "checksum"),
        (lambda state: state.update(id_map=state["id_map"].float()), "int64"),
        (lambda state: state.update(id_seed=torch.ones(2)), "one element"),
        (lambda state: state.update(weight=torch.ones(3, 5)), "size mismatch"),
    ],
)
def test_a_load_that_raises_has_changed_nothing(damage, message, strict):
    table = train(DynamicEmbedding(3, 4), [0, 1])
    before = copy.deepcopy(table.state_dict())
    state = train(DynamicEmbedding(3, 4), [2]).state_dict()
    damage(state)
    with pytest.raises((RuntimeError, ValueError), match=message):
        table.load_state_dict(state, strict=strict)
    assert_same(table.state_dict(), before)


def test_from_pretrained_is_refused_by_name(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.table = DynamicEmbedding(3, 4)
            self.post_init()

    saved, built = (Model(transformers.PretrainedConfig()) for _ in range(2))
    train(saved.table, [0, 1])
    saved.save_pretrained(tmp_path)
    with pytest.raises(AttributeError, match="from_pretrained cannot assign it"):
        Model.from_pretrained(tmp_path)
    built.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_same(outputs(built.table), outputs(saved.table))


def test_a_hashed_table_takes_no_rows_of_a_map():
    table = DynamicEmbedding(3, 4, hashed=True)
    before = table.weight.detach().clone()
    with pytest.raises(RuntimeError, match="hashed=True"):
        table.load_state_dict(train(DynamicEmbedding(3, 4), [2]).state_dict(), strict=False)
    assert_same(table.weight.detach(), before)


@pytest.mark.parametrize("cls", [torch.optim.SGD, bagjit.optim.SGD])
@pytest.mark.parametrize(
    "loads", ["table", "table, back", "table, optimizer", "optimizer, table", "in place, table"]
)
def test_momentum_stays_with_its_id_through_loads(cls, loads):
    def build():
        table = DynamicEmbedding(1, 4, seed=7)
        return table, cls(table.parameters(), lr=0.1, momentum=0.5)

    table, optimizer = build()
    train(table, [0], optimizer=optimizer)
    saved = copy.deepcopy({"table": table.state_dict(), "optimizer": optimizer.state_dict()})
    train(table, [1], optimizer=optimizer)
    saved["back"] = copy.deepcopy(table.state_dict())
    for name in loads.split(", "):
        if name == "in place":
            for key, tensor in optimizer.state[table.weight].items():
                tensor.copy_(saved["optimizer"]["state"][0][key])
        else:
            (optimizer if name == "optimizer" else table).load_state_dict(saved[name])

    id = 1 if "back" in loads else 0
    expected, its_optimizer = build()
    train(expected, [id], optimizer=None if loads == "table" else its_optimizer)
    train(expected, [id], optimizer=its_optimizer)
    torch.testing.assert_close(outputs(train(table, [id], optimizer=optimizer)), outputs(expected))


@pytest.mark.parametrize("format", [None, "int8"])
def test_a_delta_follows_a_load_of_fewer_ids(format, tmp_path):
    table = DynamicEmbedding(6, 4)
    states = [copy.deepcopy(table.state_dict())]
    for batch in [0, 1], [2, 3, 4], [5, 6, 7]:
        states.append(copy.deepcopy(train(table, batch).state_dict()))
    states.append(train(DynamicEmbedding(6, 4), [7, 0]).state_dict())  # id 7 moves to another row
    model = nn.ModuleDict({"table": table})
    exporter = bagjit.serving.Exporter(model, format=format)
    exporter.save(tmp_path / "base")
    deltas = []
    for number in 4, 2, 1, 0, 3:
        table.load_state_dict(states[number])
        deltas.append(tmp_path / f"delta{len(deltas)}")
        exporter.save_delta(deltas[-1])
        served = bagjit.serving.load(tmp_path / "base", deltas).tables[0]
        assert_same(served.id_map.ids(), table.id_map.ids())
        torch.testing.assert_close(served(IDS), outputs(table), atol=0.03 if format else 0, rtol=0)
