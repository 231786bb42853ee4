"""Converted TorchRec collections give TorchRec's results, and name a faulty feature."""

import copy

import pytest
import torch
from support import operators_run_by, run_python
from torchrec_cases import (
    FEATURES,
    ROWS,
    assert_close,
    batch,
    configs,
    converted,
    loss_of,
    simple,
    torchrec,
)

import bagjit

SEEDS = range(25)
KJT = torchrec.KeyedJaggedTensor


def assert_agree(theirs, draw):
    """16-bit tables are held to TorchRec in fp32, whose sums are not rounded to 16 bits."""
    ours = converted(theirs)
    theirs = theirs.float()
    inputs = draw(), draw()
    actual, expected = ours(inputs[0]), theirs(inputs[1])
    assert_close(actual, expected)
    with torch.inference_mode():
        assert_close(ours(draw()), expected)

    loss_of(actual).backward()
    loss_of(expected).backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        tolerance = max(1e-5, torch.finfo(own.dtype).eps)
        torch.testing.assert_close(own.grad.float(), other.grad, atol=tolerance, rtol=tolerance)
    if inputs[0].weights_or_none() is not None:
        torch.testing.assert_close(inputs[0].weights().grad, inputs[1].weights().grad)


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_pooled_outputs_and_gradients(weighted, variable):
    for seed in SEEDS:
        theirs = torchrec.EmbeddingBagCollection(configs(seed, weighted=weighted), weighted)
        assert_agree(theirs, lambda s=seed: batch(s, weighted=weighted, variable=variable))


def test_inverse_indices_take_one_call_in_inference():
    model, features = bagjit.convert(simple()), batch(2, size=4, variable=True)
    with torch.no_grad():
        assert operators_run_by(lambda: model(features)) == ["bagjit::pool_forward"]


@pytest.mark.parametrize("variable", [False, True])
def test_unpooled_outputs_and_gradients(variable):
    for seed in SEEDS:
        theirs = torchrec.EmbeddingCollection(configs(seed, False), need_indices=seed % 2 == 0)
        assert_agree(theirs, lambda s=seed: batch(s, variable=variable))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_keys_in_the_tables_order_and_weights_that_nobody_asked_for(pooled, weighted):
    for seed in range(4):
        assert_agree(simple(pooled), lambda s=seed: batch(s, ["a", "b", "c"], weighted=weighted))


@pytest.mark.parametrize("as_collection", [True, False])
def test_position_weights(as_collection):
    from torchrec.modules import feature_processor_ as processors
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    for seed in range(10):
        tables = configs(seed, weighted=True)
        longest = {name: 5 + len(table.name) for table in tables for name in table.feature_names}
        weights = {name: processors.PositionWeightedModule(n) for name, n in longest.items()}
        if as_collection:
            weights = processors.PositionWeightedModuleCollection(longest)
        collection = torchrec.EmbeddingBagCollection(tables, is_weighted=True)
        theirs = FeatureProcessedEmbeddingBagCollection(collection, weights)
        for parameter in theirs.parameters():
            torch.nn.init.normal_(parameter)
        assert_agree(theirs, lambda s=seed: batch(s))


def test_16_bit_tables_are_summed_in_fp32():
    theirs = simple().half()
    features = KJT(["a", "b", "c"], torch.zeros(4100).long(), lengths=torch.tensor([4097, 1, 2]))
    torch.nn.init.ones_(theirs.embedding_bags["t0"].weight)
    assert converted(theirs)(features)["a"][0, 0] == 4097
    assert_close(converted(theirs)(batch(0)), theirs(batch(0)), 2e-3)


@pytest.mark.parametrize("pooled", [True, False])
def test_other_types_of_table(pooled):
    for dtype in (torch.bfloat16, torch.float64):
        theirs = simple(pooled).to(dtype)
        assert_close(converted(theirs)(batch(1)), theirs.double()(batch(1)))


@pytest.mark.parametrize("pooled", [True, False])
def test_settings_given_to_the_inner_tables(pooled):
    for name, value in {"padding_idx": 3, "max_norm": 0.1, "scale_grad_by_freq": True}.items():
        if (name, pooled) != ("scale_grad_by_freq", True):  # where PyTorch's own counts are wrong
            theirs = simple(pooled)
            tables = theirs.embedding_bags if pooled else theirs.embeddings
            setattr(tables["t1"], name, value)
            assert_agree(theirs, lambda: batch(2, size=40))


@pytest.mark.parametrize("pooled", [True, False])
def test_empty_bags_and_empty_batches(pooled):
    none = torch.zeros(0).long()
    assert_agree(simple(pooled), lambda: KJT(FEATURES, none, lengths=torch.zeros(8).long()))
    features = KJT(FEATURES, none, lengths=none)
    assert_close(converted(simple(pooled))(features), simple(pooled)(features))


def test_a_tensor_dict_is_an_input_too():
    import tensordict

    jagged = {
        key: torch.nested.nested_tensor_from_jagged(own.values(), own.offsets())
        for key, own in batch(3, size=4).to_dict().items()
    }
    features, theirs = tensordict.TensorDict(jagged, batch_size=[4]), simple()
    assert_close(converted(theirs)(features), theirs(features))


@pytest.mark.parametrize("pooled", [True, False])
def test_a_collection_is_one_call(pooled):
    ours = converted(simple(pooled))
    assert operators_run_by(lambda: ours(batch(0))) == ["bagjit::pool_forward"]
    bagjit.revert(ours)
    assert operators_run_by(lambda: ours(batch(0))) == []


def test_unpooled_outputs_are_independent():
    theirs = simple(pooled=False)
    ours = converted(theirs)
    for model in (ours, theirs):
        model(batch(0))["a"].values().mul_(3).sum().backward()
    torch.testing.assert_close(
        ours.embeddings["t0"].weight.grad, theirs.embeddings["t0"].weight.grad
    )
    assert ours.embeddings["t1"].weight.grad is None
    ours.embeddings["t1"].requires_grad_(False)
    assert [own.values().requires_grad for own in ours(batch(0)).values()] == [True, True, False]


@pytest.mark.parametrize("pooled", [True, False])
def test_checkpoints_load_both_ways(pooled):
    cls = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    for seed in range(5):
        ours, theirs = converted(cls(configs(seed, pooled))), cls(configs(seed, pooled))
        assert list(ours.state_dict()) == list(theirs.state_dict())
        source, target = (ours, theirs) if seed % 2 else (theirs, ours)
        target.load_state_dict(copy.deepcopy(source.state_dict()), assign=seed > 2)
        assert_close(ours(batch(seed)), theirs.float()(batch(seed)))


def faulty(keys="abc", values=(1, 2, 3, 4, 5, 6), lengths=(1, 1, 2, 0, 1, 1), **more):
    return KJT(list(keys), torch.tensor(values), lengths=torch.tensor(lengths), **more)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("keys", ["abc", "cba"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"keys": "axc"}, KeyError, "feature 'b' is missing from the input"),
        (
            {"lengths": (1, 1, 9, 0, 1, 1)},
            RuntimeError,
            "feature 'b' add up to 11, and .* 6 values",
        ),
        ({"lengths": (1, 1, 1, 0, 1, 1)}, RuntimeError, "feature '[ac]' add up to 5, and .* 6"),
        ({"lengths": (1, 1, 3, -1, 1, 1)}, RuntimeError, "feature 'b' has the length -1 for bag 1"),
        ({"lengths": (3, 3, -2, 0, 1, 1)}, RuntimeError, "feature 'b' has the length -2 for bag 0"),
        ({"stride": 4}, RuntimeError, "feature 'b' add up to 8, and the input has 6 lengths"),
        ({"values": (1, 2, 3, ROWS, 5, 6)}, IndexError, f"feature 'b' has the index {ROWS}"),
        ({"values": (1, 2, -1, 4, 5, 6)}, IndexError, "feature 'b' has the index -1"),
    ],
)
def test_a_fault_names_its_feature(pooled, keys, fault, error, message):
    ours = converted(simple(pooled))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(error, match=message):
            ours(faulty(**{"keys": keys} | fault))


def test_faults_of_weights_and_variable_batches():
    ours = converted(simple(is_weighted=True))
    with pytest.raises(ValueError, match="feature 'a' has no weights"):
        ours(faulty())
    with pytest.raises(RuntimeError, match="feature 'b' add up to 4, and the input has 3 weights"):
        ours(faulty(weights=torch.ones(3)))
    ours.embedding_bags["t1"].mode = "mean"
    with pytest.raises(NotImplementedError, match="table 't1' has mode='mean'"):
        ours(faulty(weights=torch.ones(6)))

    ours, sizes = converted(simple()), {"stride_per_key_per_rank": [[3], [1], [2]]}
    with pytest.raises(ValueError, match="feature 'b' has 1 bags and 'a' has 3"):
        ours(faulty(**sizes))
    with pytest.raises(IndexError, match="feature 'b' has the inverse index 1 for sample 0"):
        ours(faulty(**sizes, inverse_indices=(list("abc"), torch.ones(3, 4).long())))
    with pytest.raises(KeyError, match="feature 'c' is missing from inverse_indices"):
        ours(faulty(**sizes, inverse_indices=(list("ab"), torch.zeros(2, 4).long())))


def test_bagjit_does_not_import_torchrec():
    program = "import sys, torch, bagjit.distributed; bagjit.convert(torch.nn.Embedding(1, 1))"
    assert run_python("-c", f"{program}; print('torchrec' in sys.modules)") == "False\n"
