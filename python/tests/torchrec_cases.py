"""Seeded TorchRec models and inputs. Importing this skips a test file where TorchRec is missing."""

import copy
import os
import random

import pytest
import torch

import bagjit

try:
    import torchrec
except (ImportError, OSError) as error:
    if os.environ.get("BAGJIT_REQUIRE_TORCHREC"):
        raise
    pytest.skip(f"TorchRec does not load ({error}): see docs/torchrec.md", allow_module_level=True)

ROWS = 23  # the fewest that a table has
FEATURES = ["a", "b", "c", "d"]


def configs(seed, pooled=True, weighted=False, half=True):
    """Tables that share features, and features that share tables."""
    rng = random.Random(seed)
    tables = []
    for number in range(rng.randint(1, 4)):
        own = {}
        if pooled:
            own["pooling"] = torchrec.PoolingType(
                "SUM" if weighted else rng.choice(["SUM", "MEAN"])
            )
        types = ["FP32", "FP32", "FP16", "BF16"] if half and not weighted else ["FP32"]
        tables.append(
            (torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig)(
                name=f"t{number}",
                num_embeddings=ROWS + rng.randrange(20),
                embedding_dim=rng.choice([1, 4, 7, 40]) if pooled else 3 + seed % 20,
                feature_names=rng.sample(FEATURES, rng.randint(1, 3)),
                data_type=torchrec.DataType[rng.choice(types)],
                **own,
            )
        )
    return tables


def simple(pooled=True, width=8, **options):
    """Two fp32 tables, over the features a, b and c."""
    cls = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    tables = [
        cls(name="t0", num_embeddings=ROWS, embedding_dim=width, feature_names=["a", "b"]),
        cls(name="t1", num_embeddings=ROWS + 7, embedding_dim=width, feature_names=["c"]),
    ]
    if pooled:
        return torchrec.EmbeddingBagCollection(tables, **options)
    return torchrec.EmbeddingCollection(tables, **options)


def batch(seed, keys=None, size=None, weighted=False, variable=False):
    """By default the keys are shuffled, and one of them is of no table."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    keys = keys or rng.sample([*FEATURES, "extra"], 5)
    size = rng.randint(1, 9) if size is None else size
    sizes = [rng.randint(1, size) if variable else size for _ in keys]
    dtype = rng.choice([torch.int32, torch.int64])
    lengths = torch.randint(rng.choice([2, 6]), (sum(sizes),), generator=generator, dtype=dtype)
    count = int(lengths.sum())
    more = {"lengths": lengths}
    if rng.random() < 0.3:
        more = {"offsets": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(dtype)}
    if weighted:
        more["weights"] = torch.randn(count, generator=generator).requires_grad_()
    if variable:
        order = rng.sample(range(len(keys)), len(keys))
        inverse = [torch.randint(sizes[n], (size,), generator=generator) for n in order]
        more["inverse_indices"] = [keys[n] for n in order], torch.stack(inverse)
        more["stride_per_key_per_rank"] = [[own] for own in sizes]
    values = torch.randint(ROWS, (count,), generator=generator, dtype=dtype)
    return torchrec.KeyedJaggedTensor(keys, values, **more)


def converted(model):
    return bagjit.convert(copy.deepcopy(model))


def tensors_of(output):
    if isinstance(output, dict):
        return [jagged.values() for jagged in output.values()]
    return [output.values()]


def loss_of(output):
    """A gradient that differs from element to element."""
    return sum(
        (own * torch.arange(own.numel()).view_as(own).cos()).sum() for own in tensors_of(output)
    )


def assert_close(actual, expected, tolerance=1e-5):
    assert type(actual) is type(expected)
    assert list(actual.keys()) == list(expected.keys())
    if isinstance(expected, dict):
        for ours, theirs in zip(actual.values(), expected.values(), strict=True):
            assert type(ours) is type(theirs)
            torch.testing.assert_close(ours.lengths(), theirs.lengths())
            torch.testing.assert_close(ours.weights_or_none(), theirs.weights_or_none())
    else:
        assert actual.length_per_key() == expected.length_per_key()
    torch.testing.assert_close(
        tensors_of(actual), tensors_of(expected), atol=tolerance, rtol=tolerance
    )


class Model(torch.nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.sparse = collection

    def forward(self, features: torchrec.KeyedJaggedTensor) -> torch.Tensor:
        return self.sparse(features).values() * 2


def with_position_weights(names="abc", as_collection=True):
    from torchrec.modules import feature_processor_ as processors
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    weights = {name: processors.PositionWeightedModule(5) for name in names}
    if as_collection:
        weights = processors.PositionWeightedModuleCollection(dict.fromkeys(names, 5))
    model = FeatureProcessedEmbeddingBagCollection(simple(is_weighted=True), weights)
    for own in model._feature_processors.parameters():
        torch.nn.init.normal_(own)
    return model
