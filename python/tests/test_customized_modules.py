"""What a user adds to a module still acts where a kernel would stand for that module."""

import copy

import pytest
import torch
from support import BF16, assert_same, operators_run_by
from torch import nn
from torch.nn.utils import parametrize, prune

import bagjit
from bagjit.nn import EmbeddingBagCollection, InputBlock, QuantizedEmbeddingBag

BAG = torch.tensor([0, 1]), torch.tensor([0, 2])


def powers(cls=nn.EmbeddingBag, **options):
    if issubclass(cls, nn.EmbeddingBag):
        options = {"mode": "sum"} | options
    return cls.from_pretrained(2.0 ** torch.arange(5.0)[:, None], freeze=False, **options)


class PlusFour(nn.EmbeddingBag):
    def forward(self, input, offsets=None):
        return super().forward(input, offsets) + 4


class Negated(nn.EmbeddingBag):
    def __call__(self, *inputs):
        return -super().__call__(*inputs)


class Hashing(nn.EmbeddingBag):
    def forward(self, input, offsets):
        return super().forward(input % 5, offsets)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


def assign_forward(module):
    module.forward = lambda *inputs: type(module).forward(module, *inputs) + 4


def prune_then_step(module):
    prune.custom_from_mask(module, "weight", torch.tensor([[0], [1], [1], [1], [1]]))
    module.weight_orig.data *= 3


def norm_then_step(module):
    nn.utils.weight_norm(module)
    module.weight_g.data *= 3


# Each change, and the sum of rows 0 and 1 after it.
CHANGES = {
    "hook": (lambda m: m.register_forward_hook(lambda _, __, output: 5 * output), 15),
    "hook in place": (lambda m: m.register_forward_hook(lambda _, __, y: (y.mul_(5), None)[1]), 15),
    "hook with kwargs": (
        lambda m: m.register_forward_hook(lambda *call: -call[3], with_kwargs=True),
        -3,
    ),
    "pre-hook": (lambda m: m.register_forward_pre_hook(lambda _, x: (x[0] + 1, *x[1:])), 6),
    "parametrization": (lambda m: parametrize.register_parametrization(m, "weight", Twice()), 6),
    "pruning": (prune_then_step, 6),
    "weight_norm": (norm_then_step, 9),
    "max_norm": (lambda m: setattr(m, "max_norm", 1.5), 2.5),
    "padding from the end": (lambda m: setattr(m, "padding_idx", -4), 1),
    "assigned forward": (assign_forward, 7),
}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("cls", [nn.EmbeddingBag, bagjit.nn.EmbeddingBag])
@pytest.mark.parametrize("change", CHANGES)
def test_collection_follows_a_change_to_its_table(change, cls):
    collection, (apply, expected) = EmbeddingBagCollection([powers(), powers(cls)]), CHANGES[change]
    apply(collection.tables[1])
    output = collection(torch.tensor([4, 0, 1]), lengths=torch.tensor([1, 2]))
    assert output[0].tolist() == pytest.approx([16, expected])


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "assigned forward"])
def test_from_float_follows_a_change_to_its_module(change):
    module, (apply, expected) = powers(), CHANGES[change]
    apply(module)
    assert QuantizedEmbeddingBag.from_float(module)(BAG[0][None]).item() == pytest.approx(expected)


@pytest.mark.parametrize("change", [name for name in CHANGES if "padding" not in name])
def test_input_block_follows_a_change_to_its_table(change):
    block, (apply, expected) = (
        InputBlock(powers(nn.Embedding), powers(nn.Embedding)),
        CHANGES[change],
    )
    apply(block.tokens)
    output = block(BAG[0], torch.tensor([4])) - 16
    assert output.sum().item() == pytest.approx(11 if apply is assign_forward else expected)


def test_collection_calls_a_subclass():
    assert EmbeddingBagCollection([powers(PlusFour)])(*BAG).item() == 7
    assert EmbeddingBagCollection([powers(Negated)])(*BAG).item() == -3
    assert EmbeddingBagCollection([powers(Hashing)])(BAG[0] + 100, BAG[1]).item() == 3


def test_from_float_refuses_what_it_cannot_keep():
    patched = powers()
    assign_forward(patched)
    for module in powers(PlusFour), powers(Negated), patched:
        with pytest.raises(ValueError, match="has its own forward"):
            QuantizedEmbeddingBag.from_float(module)
    with pytest.raises(TypeError, match="has no bags: use QuantizedEmbedding"):
        QuantizedEmbeddingBag.from_float(nn.Embedding(5, 4))
    with pytest.raises(TypeError, match="Linear: must be an EmbeddingBag"):
        QuantizedEmbeddingBag.from_float(nn.Linear(5, 4))


def test_hook_that_logs_is_called_by_a_quantized_table():
    module, log = powers(), []
    module.name = "films"
    module.register_forward_hook(lambda table, _, output: log.append((table.name, output.item())))
    assert QuantizedEmbeddingBag.from_float(module)(BAG[0][None]).item() == 3
    assert log == [("films", 3)]


def test_hook_that_logs_changes_no_bit_of_a_collections_training():
    def trained(collection):
        optimizer = bagjit.optim.Adam(collection.parameters(), lr=0.1, weight_decay=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            optimizer.zero_grad()
            output = collection(torch.randint(200, (80,)), torch.arange(5) * 20, torch.rand(80))
            output.square().sum().backward()
            optimizer.step()
        return output, collection.state_dict()

    tables = [nn.EmbeddingBag(200, 8, mode=mode, dtype=BF16) for mode in ("sum", "mean")]
    collection, log = EmbeddingBagCollection(tables), []
    expected = trained(copy.deepcopy(collection))
    tables[0].register_forward_hook(lambda _, __, output: log.append(output.shape))
    assert_same(trained(collection), expected)
    assert log == [(2, 8)] * 3


def test_calling_one_table_takes_no_precision_from_another():
    narrow = nn.EmbeddingBag.from_pretrained(torch.tensor([[1], [2**-8]], dtype=BF16), mode="sum")
    collection = EmbeddingBagCollection([narrow, powers(PlusFour)])
    output = collection(BAG[0].repeat(2), torch.tensor([0, 2, 4]))
    assert output.tolist() == [[1 + 2**-8, 7]]


def test_backward_hook_and_late_scale_grad_by_freq_reach_a_collection():
    hooked, scaled = powers(), powers()
    hooked.register_full_backward_pre_hook(lambda _, gradients: (3 * gradients[0],))
    collections = [EmbeddingBagCollection([table]) for table in (hooked, scaled)]
    scaled.scale_grad_by_freq = True
    for collection in collections:
        collection(torch.tensor([0, 0]), BAG[1]).backward()
    assert [table.weight.grad[0].item() for table in (hooked, scaled)] == [6, 1]


def test_global_hook_reaches_the_tables():
    def double_tables(module, _, output):
        return 2 * output if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None

    with nn.modules.module.register_module_forward_hook(double_tables):
        assert EmbeddingBagCollection([powers()])(*BAG).item() == 6
        assert InputBlock(powers(nn.Embedding), powers(nn.Embedding))(BAG[0]).sum() == 12


def test_removing_a_hook_brings_back_the_one_call():
    collection = EmbeddingBagCollection([powers()], [0, 0])
    with collection.tables[0].register_forward_hook(lambda _, __, output: -output):
        assert collection(BAG[0], torch.arange(3)).tolist() == [[-1, -2]]
    assert operators_run_by(lambda: collection(BAG[0], torch.arange(3))) == ["bagjit::pool_forward"]


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [([4, 5], [0, 1, 2], "= 5"), ([4, 4], [0, 1, 3], "= 3"), ([4, 4], [1, 1, 2], "= 1")],
)
def test_bad_input_changes_no_table_of_a_collection_with_hooks(indices, offsets, message):
    collection = EmbeddingBagCollection([powers(max_norm=1.0), powers()])
    collection.tables[0].register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=message):
        collection(torch.tensor(indices), torch.tensor(offsets))
    assert collection.tables[0].weight[4].item() == 16


def test_bad_position_changes_no_table_of_an_input_block():
    block = InputBlock(powers(nn.Embedding, max_norm=1.0), powers(nn.Embedding))
    with pytest.raises(IndexError, match="= 5"):
        block(torch.tensor([4]), torch.tensor([5]))
    assert block.tokens.weight[4].item() == 16


def test_input_block_calls_an_assigned_forward_of_its_norm():
    block = InputBlock(powers(nn.Embedding), powers(nn.Embedding), norm=nn.LayerNorm(1))
    block.norm.forward = torch.neg
    assert block(BAG[0]).flatten().tolist() == [-2, -4]


def test_input_block_adds_no_bias_that_its_rms_norm_would_not():
    block = InputBlock(powers(nn.Embedding), powers(nn.Embedding), norm=nn.RMSNorm(1))
    block.norm.bias = nn.Parameter(torch.ones(1))
    assert block(BAG[0]).flatten().tolist() == pytest.approx([1, 1])


def test_input_block_adds_what_an_assigned_forward_returns():
    block = InputBlock(powers(nn.Embedding), powers(nn.Embedding))
    block.positions.forward = lambda ids: torch.tensor(10.0)
    assert block(BAG[0]).flatten().tolist() == [11, 12]


def test_sharding_refuses_or_names_what_it_cannot_run():
    pytest.importorskip("torch", "2.14")

    def shard(table):
        return bagjit.distributed.ShardedEmbeddingBagCollection(EmbeddingBagCollection([table]))

    pruned, hooked = powers(), powers()
    prune_then_step(pruned)
    hooked.register_forward_hook(lambda *_: None)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(ValueError, match="PlusFour has its own forward"):
            shard(powers(PlusFour))
        with pytest.raises(ValueError, match="parametrized or pruned"):
            shard(pruned)
        with pytest.raises(ValueError, match="hooks, which its shards cannot run"):
            shard(hooked)
        collection = EmbeddingBagCollection([powers()])
        collection.register_forward_hook(lambda _, __, output: -output)
        assert bagjit.distributed.ShardedEmbeddingBagCollection(collection)(*BAG).item() == -3
        assign_forward(collection)
        with pytest.raises(ValueError, match="EmbeddingBagCollection, has its own forward"):
            bagjit.distributed.ShardedEmbeddingBagCollection(collection)
        for cast in nn.Module.bfloat16, lambda module: module.type(BF16):
            output = cast(shard(QuantizedEmbeddingBag.from_float(powers())))(*BAG)
            assert_same(output, torch.tensor([[3]], dtype=BF16))
        padded = powers()
        padded.padding_idx = -4
        assert shard(padded)(*BAG).item() == 1
    finally:
        torch.distributed.destroy_process_group()
