"""What TorchRec and PyTorch do to a model still works once it is converted."""

import copy
import gc
import io
import re
import weakref
from pathlib import Path

import pytest
import torch
from support import TESTS, operators_run_by
from torchrec_cases import Model, assert_close, batch, converted, loss_of, simple, torchrec

import bagjit

both = pytest.mark.parametrize("pooled", [True, False])


def tables_of(collection):
    return next(collection.children())


def is_one_call(collection):
    return len(operators_run_by(lambda: collection(batch(0)))) == 1


@both
def test_convert_keeps_the_class_and_revert_leaves_nothing(pooled):
    model = simple(pooled)
    cls, attributes, parameters = type(model), set(vars(model)), list(model.parameters())
    bagjit.convert(bagjit.convert(model))
    assert type(model) is cls
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert is_one_call(model)
    bagjit.revert(model)
    assert set(vars(model)) == attributes
    assert all(type(table).__module__.startswith("torch.") for table in tables_of(model).values())


def test_convert_asks_for_huge_pages_and_leaves_the_table_in_place():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("transparent huge pages are off")
    model = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(70_000, 128, "large")])
    (weight,) = model.parameters()
    address, before = weight.data_ptr(), weight.clone()
    bagjit.convert(model)
    assert weight.data_ptr() == address
    assert weight.equal(before)
    maps = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    middle = address + weight.nbytes // 2
    assert (
        "hg" in next(f for low, high, f in maps if int(low, 16) <= middle < int(high, 16)).split()
    )


def test_a_forward_of_the_users_is_left_alone():
    class Scaled(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    class Named(torchrec.EmbeddingBagCollection):
        pass

    theirs, skipped = Scaled(simple().embedding_bag_configs()), []
    ours = bagjit.convert(copy.deepcopy(theirs), on_skip=lambda *why: skipped.append(why))
    assert skipped == [("", "has its own forward")]
    torch.testing.assert_close(ours(batch(0)), theirs(batch(0)))
    assert is_one_call(converted(Named(simple().embedding_bag_configs())))


@both
def test_copies_have_their_own_tables(pooled):
    theirs = simple(pooled)
    ours, file = converted(theirs), io.BytesIO()
    torch.save(ours, file)
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for parameter in ours.parameters():
        torch.nn.init.zeros_(parameter)
    for each in copies:
        assert is_one_call(each)
        assert_close(each(batch(1)), theirs(batch(1)))
        loss_of(each(batch(1))).backward()
        assert all(parameter.grad is not None for parameter in each.parameters())


def test_a_pickle_of_the_first_form_opens():
    saved = torch.load(TESTS / "fixtures" / "torchrec_v1.pt", weights_only=False)
    for collection in saved:
        assert is_one_call(collection)
        assert_close(collection(batch(0)), bagjit.revert(copy.deepcopy(collection))(batch(0)))


def test_dropping_a_model_frees_its_tables_at_once():
    gc.disable()
    try:
        model = bagjit.convert(simple())
        table = weakref.ref(model.embedding_bags["t0"].weight)
        del model
        assert table() is None
    finally:
        gc.enable()


@both
def test_hooks_see_what_they_saw(pooled):
    theirs = simple(pooled)
    ours, seen = converted(theirs), []
    for model in (ours, theirs):
        model.register_forward_hook(lambda *_: seen.append("whole"))
        tables_of(model)["t1"].register_forward_hook(
            lambda _, args, kwargs, output: seen.append(list(kwargs)) or output + 1,
            with_kwargs=True,
        )
    assert_close(ours(batch(0)), theirs(batch(0)))
    assert len(seen) == 4
    assert seen[:2] == seen[2:]


def test_a_table_that_is_replaced_is_used():
    theirs = simple()
    ours = converted(theirs)
    ours.embedding_bags["t1"] = bagjit.nn.QuantizedEmbeddingBag.from_float(
        ours.embedding_bags["t1"]
    )
    theirs.embedding_bags["t1"].weight.data = ours.embedding_bags["t1"].dequantize()
    assert_close(ours(batch(0)), theirs(batch(0)))
    assert is_one_call(ours)


@both
def test_a_model_on_the_meta_device(pooled):
    theirs = simple(pooled)
    ours = bagjit.convert(simple(pooled, device=torch.device("meta"))).to_empty(device="cpu")
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(batch(0)), theirs(batch(0)))


@both
def test_torchrec_quantizes_it(pooled):
    from torchrec.inference.modules import quantize_inference_model

    theirs = Model(simple(pooled, width=16))
    ours = quantize_inference_model(converted(theirs))
    theirs = quantize_inference_model(theirs)
    assert type(ours.sparse) is type(theirs.sparse)
    assert type(ours.sparse).__module__.startswith("torchrec.quant")
    features = batch(0, ["a", "b", "c"])
    assert_close(ours.sparse(features), theirs.sparse(features), 0)


@both
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_fx_and_script(pooled):
    from torchrec.fx import symbolic_trace

    theirs = simple(pooled)
    ours = converted(theirs)
    for captured in (symbolic_trace(ours), torch.jit.script(ours)):
        for seed in (0, 1):
            assert_close(captured(batch(seed)), theirs(batch(seed)))
    assert is_one_call(ours)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_fx_and_script_of_the_model_around_it():
    from torchrec.fx import symbolic_trace

    theirs = Model(simple())
    ours = converted(theirs)
    traced = symbolic_trace(ours)
    for captured in (traced, torch.jit.script(traced), torch.jit.script(ours)):
        torch.testing.assert_close(captured(batch(1)), theirs(batch(1)))
    assert is_one_call(ours.sparse)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_trace_and_export_of_a_model_that_builds_its_input():
    class Flat(Model):
        def forward(self, values, lengths):
            return super().forward(torchrec.KeyedJaggedTensor(list("abc"), values, lengths=lengths))

    def arrays(seed):
        features = batch(seed, list("abc"), 4)
        return features.values().long(), features.lengths().long()

    theirs = Flat(simple())
    ours, sizes = converted(theirs), [{0: torch.export.Dim.DYNAMIC}, None]
    for strict in (False, True):
        exported = torch.export.export(ours, arrays(0), dynamic_shapes=sizes, strict=strict)
        assert list(exported.state_dict) == list(theirs.state_dict())
        torch.testing.assert_close(exported.module()(*arrays(1)), theirs(*arrays(1)))
    torch.testing.assert_close(torch.jit.trace(ours, arrays(0))(*arrays(0)), theirs(*arrays(0)))


def assert_compiles(theirs, batches, backend="aot_eager", **options):
    torch.compiler.reset()
    ours = converted(theirs)
    compiled = torch.compile(ours, backend=backend, **options)
    for draw in batches:
        actual, expected = compiled(draw()), theirs(draw())
        assert_close(actual, expected)
        loss_of(actual).backward()
        loss_of(expected).backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_to_one_graph(backend):
    batches = [lambda s=seed: batch(s, ["a", "b", "c"], weighted=True) for seed in (0, 4)]
    assert_compiles(simple(is_weighted=True), batches, backend, fullgraph=True)


@pytest.mark.parametrize(
    ("backend", "fullgraph"),
    [
        ("aot_eager", True),
        pytest.param("aot_eager", False, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("pooled", "variable"), [(True, False), (True, True), (False, False)])
def test_compiles_with_keys_in_any_order(pooled, variable, fullgraph, backend):
    batches = [lambda: batch(5, size=4, variable=variable)]
    if variable and backend == "inductor":  # TorchRec's own fails, on a fake kernel of FBGEMM's
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="group_index_select_dim0"):
            torch.compile(simple(pooled), fullgraph=fullgraph)(batches[0]())
        return
    assert_compiles(simple(pooled), batches, backend, fullgraph=fullgraph)


@both
@torch.no_grad()
def test_bagjit_quantizes_and_saves_it(pooled, tmp_path):
    options = {"is_weighted": True} if pooled else {}
    model, features = simple(pooled, **options), batch(3, list("abc"), 5, weighted=pooled)
    floats = copy.deepcopy(model)
    bagjit.serving.save(tmp_path / "model", model, "int8")
    bagjit.quantize(model)
    for name, weight in floats.named_parameters():
        weight.detach().copy_(model.get_submodule(name.removesuffix(".weight")).dequantize())
    output, loaded = model(features), bagjit.serving.load(tmp_path / "model")
    assert loaded.feature_names == ("a", "b", "c")
    for name in "abc":
        pair = output[name], floats(features)[name]
        torch.testing.assert_close(*(pair if pooled else (each.values() for each in pair)))
    if pooled:
        served = loaded(features.values(), features.offsets(), features.weights())
        assert served.equal(output.values())


def test_a_table_keyed_by_raw_ids_can_take_a_tables_place():
    model = bagjit.convert(simple())
    table = bagjit.nn.DynamicEmbeddingBag(4, 8, mode="sum", include_last_offset=True)
    model.embedding_bags["t1"] = table
    values, lengths = torch.tensor([1, 2, -(2**50)]), torch.ones(3, dtype=torch.int64)
    output = model(torchrec.KeyedJaggedTensor(list("abc"), values, lengths=lengths))
    assert table.id_map.ids().tolist() == [-(2**50)]
    assert output["c"].equal(table.weight[:1])


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("how", ["eager", "hooked", "compiled"])
@pytest.mark.parametrize("hashed", [False, True])
def test_an_unconverted_collection_gives_a_dynamic_table_no_extra_bag(how, hashed):
    model, values = simple(), torch.arange(3)
    features = torchrec.KeyedJaggedTensor(list("abc"), values, lengths=torch.ones_like(values))
    table = bagjit.nn.DynamicEmbeddingBag(4, 8, mode="sum", hashed=hashed)
    model.embedding_bags["t1"] = table
    if how == "hooked":
        table.register_forward_hook(lambda *_: None)
    call = torch.compile(model, backend="eager") if how == "compiled" else model
    with pytest.raises(NotImplementedError, match="include_last_offset=True"):
        call(features)
    alone = bagjit.nn.DynamicEmbeddingBag(4, 8, hashed=hashed)
    alone = torch.compile(alone, backend="eager", fullgraph=hashed) if how == "compiled" else alone
    assert len(table(values, values)) == len(alone(values, values)) == 3
    table.include_last_offset = True
    assert call(features).values().shape == (1, 24)
