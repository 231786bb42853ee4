"""A quantized table's settings, through saving, loading and casts.

The fixtures hold the state of `saved_table()` in each version, and a pickle of `every_module()`.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import BF16, FP16, FP32, FP64, TESTS, assert_same
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection, InputBlock, QuantizedEmbeddingBag

SETTINGS = {"mode": "sum", "include_last_offset": True, "padding_idx": 2}
BAGS = torch.tensor([0, 1, 2, 4]), torch.tensor([0, 2, 4])
SUMS = torch.tensor([[3.0] * 4, [16.0] * 4])
IDS = torch.tensor([[0, 1]])


def powers():
    return 2.0 ** torch.arange(5.0)[:, None].repeat(1, 4)


def saved_table(**options):
    module = nn.EmbeddingBag.from_pretrained(powers(), **SETTINGS)
    return QuantizedEmbeddingBag.from_float(module, **options)


def every_module():
    rows = bagjit.nn.Embedding.from_pretrained(powers())
    bags = bagjit.convert(nn.EmbeddingBag.from_pretrained(powers(), mode="max"))
    block = InputBlock(rows, rows, norm=bagjit.nn.RMSNorm(4))
    return nn.ModuleList([EmbeddingBagCollection([saved_table(), bags]), block])


def fixture(version):
    return torch.load(TESTS / f"fixtures/quantized_state_v{version}.pt")


def test_state_is_the_newest_fixture():
    assert_same(saved_table().state_dict(), fixture(2))


@pytest.mark.parametrize("given", [{}, SETTINGS])
def test_settings_come_from_the_state(given):
    module = QuantizedEmbeddingBag(5, 4, "int8", **given)
    module.load_state_dict(fixture(2))
    assert_same(module(*BAGS), SUMS)
    assert_same(module.state_dict(), fixture(2))


def test_sum_table_loads_as_a_sum_table():
    module = QuantizedEmbeddingBag(5, 4, "int8")
    module.load_state_dict(saved_table().state_dict())
    assert module(IDS)[0, 0] == 3


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize(
    ("name", "value"), [("mode", "mean"), ("include_last_offset", False), ("padding_idx", 0)]
)
def test_given_setting_that_contradicts_the_state_is_refused(name, value, assigned):
    module = QuantizedEmbeddingBag(5, 4, **({} if assigned else {name: value}))
    if assigned:
        setattr(module, name, value)
    with pytest.raises(RuntimeError, match=f"saved with {name}={SETTINGS[name]!r}, but"):
        module.load_state_dict(fixture(2))
    assert not module.weight.any()


def test_setting_that_was_assigned_is_saved():
    module, fresh = saved_table(), QuantizedEmbeddingBag(5, 4)
    module.mode, module.padding_idx = "max", -1
    fresh.load_state_dict(module.state_dict())
    assert fresh(*BAGS)[:, 0].tolist() == module(*BAGS)[:, 0].tolist() == [2, 4]


def test_version_1_loads_and_warns_if_nobody_names_the_mode():
    module = QuantizedEmbeddingBag(5, 4, **SETTINGS)
    module.load_state_dict(fixture(1))
    assert_same(module(*BAGS), SUMS)
    assert_same(module.state_dict(), fixture(2))
    with pytest.warns(UserWarning, match="saved without its mode"):
        QuantizedEmbeddingBag(5, 4).load_state_dict(fixture(1))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("version", "given"), [(1, SETTINGS), (2, {})])
def test_loader_that_reads_in_place_takes_each_version(version, given, tmp_path):
    dcp.save(fixture(version), checkpoint_id=tmp_path)
    module = QuantizedEmbeddingBag(5, 4, **given)
    dcp.load(state := module.state_dict(), checkpoint_id=tmp_path)
    module.load_state_dict(state)
    assert_same(module(*BAGS), SUMS)
    assert_same(module.state_dict(), fixture(2))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_pytorchs_quantized_state_is_a_sum_table():
    table = nn.EmbeddingBag(5, 4, mode="sum")
    table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    module = QuantizedEmbeddingBag(5, 4)
    theirs = torch.ao.nn.quantized.EmbeddingBag.from_float(table)  # its state points into it
    module.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(module(IDS), table(IDS), atol=0.05, rtol=0)


def test_row_map_comes_from_the_state():
    pruned = saved_table(row_map=torch.tensor([4, -1, 0, 0, 0, 3], dtype=torch.int32))
    module = QuantizedEmbeddingBag(5, 4)
    module.load_state_dict(pruned.state_dict(), strict=False)
    assert module(torch.tensor([[0, 1, 5]]))[0, 0] == 24


def test_table_built_on_the_meta_device_saves_and_loads():
    with torch.device("meta"):
        empty, assigned = QuantizedEmbeddingBag(5, 4, **SETTINGS), QuantizedEmbeddingBag(5, 4)
    assert_same(empty.to_empty(device="cpu").state_dict()["layout"], fixture(2)["layout"])
    assigned.load_state_dict(fixture(2), assign=True)
    assert_same(assigned(*BAGS), SUMS)


def test_pickle_of_0_1_0_runs_casts_and_reverts():
    model = torch.load(TESTS / "fixtures/modules_v0_1_0.pt", weights_only=False)
    assert_same(model.state_dict(), every_module().state_dict())
    assert_same(model[1](IDS), every_module()[1](IDS))
    assert model[0](*BAGS).tolist() == [[3] * 4 + [16] * 4]
    assert model.bfloat16()[0](*BAGS).dtype == BF16
    assert type(bagjit.revert(model)[0].tables[1]) is nn.EmbeddingBag


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.bfloat16, BF16),
        (nn.Module.half, FP16),
        (nn.Module.double, FP64),
        (lambda model: model.to("cpu", BF16), BF16),
        (lambda model: model.type(BF16), BF16),
        (lambda model: model.half().cpu().share_memory(), FP16),
    ],
)
def test_cast_sets_the_output_type_unless_it_was_given(cast, dtype):
    model = cast(nn.Sequential(saved_table(), nn.Linear(4, 1)))
    assert model(IDS).dtype == dtype
    assert_same(model[0](*BAGS), SUMS.to(dtype))
    assert_same(model[0].state_dict(), fixture(2))
    assert cast(EmbeddingBagCollection([saved_table()]))(*BAGS).dtype == dtype
    assert cast(saved_table(output_dtype=FP32))(IDS).dtype == FP32
