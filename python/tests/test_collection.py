import copy

import pytest
import torch
from support import BF16, FP16, FP32, assert_same, leaf, operators_run_by, random_bags

import bagjit
from bagjit.nn import EmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag

FEATURES, BAGS, ROWS = [0, 1, 2, 0, 3], 7, 9


def collection(dtypes=(FP32,) * 4, **options):
    tables = [
        EmbeddingBag(ROWS, 4, mode="sum", dtype=dtypes[0], padding_idx=2, **options),
        EmbeddingBag(ROWS + 5, 17, mode="mean", dtype=dtypes[1], **options),
        EmbeddingBag(ROWS, 3, mode="max", dtype=dtypes[2]),
        EmbeddingBag(ROWS, 64, mode="sum", dtype=dtypes[3], sparse=True),
    ]
    return EmbeddingBagCollection(tables, FEATURES)


def one_by_one(module, indices, offsets, weights=None):
    outputs = []
    for feature, position in enumerate(module.features):
        table, own = module.tables[position], offsets[feature * BAGS : (feature + 1) * BAGS + 1]
        span = slice(own[0], own[-1])
        own_weights = weights[span] if weights is not None and table.mode == "sum" else None
        outputs.append(table(indices[span], own[:-1] - own[0], own_weights))
    return torch.cat(outputs, dim=1)


@pytest.fixture
def batch():
    return random_bags(ROWS, len(FEATURES) * BAGS)


@pytest.mark.parametrize(
    ("lengths", "index_type"), [(True, torch.int32), (True, int), (False, int)]
)
def test_matches_its_tables_one_by_one(batch, lengths, index_type):
    module, (indices, offsets) = collection(), (t.to(index_type) for t in batch)
    weights = leaf(torch.randn(len(indices)))
    bags = {"lengths": offsets.diff()} if lengths else {"offsets": offsets}
    outputs = [
        module(indices, per_sample_weights=weights, **bags),
        one_by_one(module, indices, offsets, weights),
    ]
    assert_same(*outputs)

    grad = torch.randn_like(outputs[0])
    found, expected = (
        torch.autograd.grad(o, [*module.parameters(), weights], grad) for o in outputs
    )
    assert [g.is_sparse for g in found] == [False, False, False, True, False]
    torch.testing.assert_close([g.to_dense() for g in found], [g.to_dense() for g in expected])


def test_mixed_types_are_rounded_once(batch):
    module = collection([BF16, FP16, FP32, BF16])
    exact = copy.deepcopy(module).float()(*batch)
    assert_same(module(*batch), exact)
    module.output_dtype = BF16
    assert_same(module(*batch), exact.bfloat16())
    module(*batch).sum().backward()
    assert [p.grad.dtype for p in module.parameters()] == [BF16, FP16, FP32, BF16]


def test_quantized_beside_trained_tables(batch):
    module = collection()
    module.tables[0] = QuantizedEmbeddingBag.from_float(module.tables[0], "int4")
    assert_same(module(*batch), one_by_one(module, *batch))
    module(*batch).sum().backward()
    assert all(p.grad is not None for p in module.parameters())


def test_max_norm(batch):
    module = collection(max_norm=1.0)
    twin = copy.deepcopy(module)
    torch.testing.assert_close(module(*batch), one_by_one(twin, *batch))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


def test_bad_index_in_the_last_feature_changes_no_table(batch):
    module, (indices, offsets) = collection(max_norm=1.0), batch
    before = copy.deepcopy(module.state_dict())
    indices[-1] = ROWS
    with pytest.raises(IndexError, match=rf"indices\[{len(indices) - 1}\] = {ROWS}"):
        module(indices, offsets)
    assert_same(module.state_dict(), before)


@pytest.mark.parametrize("split", ["one group", "a group each", "one frozen"])
def test_fused_training_matches_its_tables_one_by_one(split):
    def trained(module, forward):
        parameters = [*module.parameters()]
        if split == "one frozen":
            parameters[1].requires_grad_(False)
        if split == "a group each":
            parameters = [{"params": [p], "lr": 0.1 * (i + 1)} for i, p in enumerate(parameters)]
        optimizer = bagjit.optim.RowwiseAdagrad(parameters, lr=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            optimizer.zero_grad()
            indices, offsets = random_bags(ROWS, len(FEATURES) * BAGS)
            forward(module, indices, offsets, torch.rand(len(indices))).square().sum().backward()
            optimizer.step()
        return module.state_dict()

    module = collection()
    expected = trained(copy.deepcopy(module), one_by_one)
    torch.testing.assert_close(trained(module, EmbeddingBagCollection.__call__), expected)


def test_a_training_step_is_two_calls(batch):
    module = collection()
    optimizer = bagjit.optim.SGD(module.parameters())

    def step():
        module(*batch).sum().backward()
        optimizer.step()

    step()
    assert set(operators_run_by(step)) == {"bagjit::pool_forward"}


def test_hands_back_under_torch_func_and_in_double_backward(batch):
    module = collection()
    module.tables[3].sparse = False
    parameters = dict(module.named_parameters())
    expected = torch.autograd.grad(module(*batch).sum(), [*parameters.values()])
    found = torch.func.grad(lambda p: torch.func.functional_call(module, p, batch).sum())(
        parameters
    )
    torch.testing.assert_close(tuple(found.values()), expected)
    found = torch.autograd.grad(module(*batch).sum(), [*parameters.values()], create_graph=True)
    torch.testing.assert_close(found, expected)


def test_no_bags_and_unused_tables():
    module = EmbeddingBagCollection([EmbeddingBag(3, 2), EmbeddingBag(3, 5)], [1, 1])
    output = module(torch.tensor([], dtype=int), torch.tensor([0]))
    output.sum().backward()
    assert output.shape == (0, 10)
    assert module.tables[0].weight.grad is None
    assert_same(module.tables[1].weight.grad, torch.zeros(3, 5))
    assert list(module.state_dict()) == ["tables.0.weight", "tables.1.weight"]


def test_bad_arguments(batch):
    indices, offsets = batch
    with pytest.raises(ValueError, match=r"offsets has 35 elements: must have 5 \* B \+ 1"):
        collection()(indices, offsets[:-1])
    with pytest.raises(ValueError, match="either offsets or lengths"):
        collection()(indices)
    with pytest.raises(ValueError, match=r"features\[1\] = 1"):
        EmbeddingBagCollection([EmbeddingBag(3, 2)], [0, 1])
    with pytest.raises(TypeError, match=r"tables\[0\] is a Linear"):
        EmbeddingBagCollection([torch.nn.Linear(3, 2)])
    with pytest.raises(ValueError, match="scale_grad_by_freq"):
        collection(scale_grad_by_freq=True)


@pytest.mark.parametrize("sparse", [False, True])
def test_backward_of_many_tables_is_one_call(sparse):
    tables = [torch.nn.EmbeddingBag(3, 2, mode="sum", sparse=sparse) for _ in range(50)]
    indices = torch.arange(50) % 3
    output = EmbeddingBagCollection(tables)(indices, torch.arange(51))
    assert len(operators_run_by(lambda: output.backward(torch.arange(100.0)[None]))) == 1
    expected = torch.zeros(50, 3, 2)
    expected[torch.arange(50), indices] = torch.arange(100.0).view(50, 2)
    assert_same(torch.stack([table.weight.grad.to_dense() for table in tables]), expected)
    if sparse:  # each has room for its own lookups, not the whole batch's
        assert tables[0].weight.grad.values().untyped_storage().nbytes() == 8
