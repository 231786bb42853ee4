"""A model file gives the outputs of TorchRec's position weights, ZCH maps and sequences."""

import pytest
import torch
from support import assert_same
from test_serving import bytes_of, from_cpp
from torch import nn
from torchrec_cases import batch, simple, torchrec, with_position_weights

import bagjit
from bagjit import serving

LARGEST = torch.iinfo(torch.int64).max


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_managed_collisions(pooled=True, **options):
    from torchrec.modules import mc_embedding_modules as wrappers
    from torchrec.modules import mc_modules as mc

    tables, cpu = simple(pooled), torch.device("cpu")
    configs = tables.embedding_bag_configs() if pooled else tables.embedding_configs()
    maps = {
        config.name: mc.MCHManagedCollisionModule(
            config.num_embeddings, cpu, mc.LFU_EvictionPolicy(), 1, **options
        )
        for config in configs
    }
    cls = wrappers.ManagedCollisionEmbeddingCollection
    if pooled:
        cls = wrappers.ManagedCollisionEmbeddingBagCollection
    return cls(tables, mc.ManagedCollisionCollection(maps, configs))


def raw_ids(count):
    ids = torch.randint(-40, 40, (3 * count,)) * 2**50
    ids[::7] = LARGEST  # which marks TorchRec's free slots
    return torchrec.KeyedJaggedTensor(list("abc"), ids, lengths=torch.ones_like(ids))


def assert_served(expected, features, base, *deltas):
    request = {"indices": features.values().long(), "offsets": features.offsets().long()}
    loaded = serving.load(base, deltas)
    torch.testing.assert_close(loaded(*request.values()), expected)
    if isinstance(loaded.tables[0], nn.EmbeddingBag | bagjit.nn.QuantizedEmbeddingBag):
        updates = [word for delta in deltas for word in ("--update", delta)]
        torch.testing.assert_close(from_cpp(request, base, *updates), expected)


@pytest.mark.parametrize(("names", "as_collection"), [("abc", True), ("b", True), ("abc", False)])
@torch.no_grad()
def test_position_weights(names, as_collection):
    model, features = with_position_weights(names, as_collection), batch(1, list("abc"), 9)
    exporter = serving.Exporter(model)
    exporter.save("model")
    assert_served(model(features).values(), features, "model")
    for own in model._feature_processors.parameters():
        own.add_(1)
    assert exporter.save_delta("delta") == 0
    assert_served(model(features).values(), features, "model", "delta")


@pytest.mark.parametrize("pooled", [True, False])
@torch.no_grad()
def test_managed_collisions_as_they_fill_and_evict(pooled):
    model = with_managed_collisions(pooled)
    exporter, files = serving.Exporter(model), []
    for step in range(5):
        files.append(f"file-{step}")
        (exporter.save_delta if step else exporter.save)(files[-1])
        output, _ = model.eval()(features := raw_ids(60))
        expected = output.values() if pooled else torch.cat([output[n].values() for n in "abc"], 1)
        assert_served(expected, features, *files)
        known = raw_ids(4 * step + 2)
        known.values().clamp_(max=LARGEST - 1)
        model.train()(known)
    serving.save("again", serving.load(files[0], files[1:]))
    assert serving.load("again").version == exporter.version


@torch.no_grad()
def test_managed_collisions_on_quantized_tables():
    model = with_managed_collisions()
    model(raw_ids(9))
    serving.save("floats", model, lambda *_: "int4")
    serving.save("packed", bagjit.quantize(model, lambda *_: "int4").eval())
    assert bytes_of("floats") == bytes_of("packed")
    assert_served(model(features := raw_ids(30))[0].values(), features, "packed")


def hooked_positions():
    model = with_position_weights()
    model._feature_processors.register_forward_hook(lambda *_: None)
    return model


def also_unmapped():
    model = with_managed_collisions()
    return nn.ModuleList([model, model._embedding_module])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (hooked_positions, "weights of its own"),
        (lambda: with_managed_collisions(input_hash_func=torch.remainder), "input_hash_func"),
        (lambda: with_managed_collisions(output_global_offset=1), "other rows"),
        (also_unmapped, "also used without it"),
    ],
)
def test_a_wrapper_that_does_more_is_refused(build, reason):
    model = nn.ModuleDict({"words": nn.Embedding(5, 4), "sparse": build()})
    with pytest.raises(ValueError, match=f"^(module ')?sparse.*{reason}"):
        serving.save("model", model)
    serving.save("model", model, leave_out=["sparse"])
    assert serving.load("model").feature_names == ("words",)


def test_a_wrapper_cannot_lose_its_weights_alone():
    with pytest.raises(ValueError, match="weights of its own"):
        serving.save("model", with_position_weights(), leave_out=["_feature_processors"])


@torch.no_grad()
def test_sequences_beside_pooled_features():
    model = nn.ModuleDict({"bags": nn.EmbeddingBag(9, 4), "rows": simple(pooled=False)})
    model["words"] = nn.Embedding(30, 4)
    serving.save("model", model, sequences=["words"])
    features, bags = batch(2, list("abc")), torch.tensor([[1, 2]])
    given = {name: features[name].values() for name in "abc"} | {"bags": bags, "words": bags[0]}
    pooled, sequences = serving.load("model")(given)
    assert_same(pooled, model["bags"](bags))
    expected = {name: rows.values() for name, rows in model["rows"](features).items()}
    assert_same(sequences, expected | {"words": model["words"](bags[0])})
    with pytest.raises(ValueError, match="'bags', which pools"):
        serving.save("model", model, sequences=["bags"])
    with pytest.raises(ValueError, match="sequences has 'wrds'"):
        serving.save("model", model, sequences=["wrds"])
