import copy
import inspect
import io
import pickle

import pytest
import torch
from support import BF16, assert_same, operators_run_by
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import bagjit

NAMES = ["Embedding", "EmbeddingBag", "LayerNorm", "RMSNorm"]
INDICES = torch.tensor([[0, 2, 2], [4, 1, 0]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 4, padding_idx=1)
        self.bags = nn.EmbeddingBag(5, 4)
        self.norms = nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.words.weight

    def forward(self, indices):
        return self.head(self.norms(self.words(indices).sum(1) + self.bags(indices)))


@pytest.fixture
def models():
    original = Model()
    return bagjit.convert(copy.deepcopy(original)), original


def assert_alike(function, models):
    torch.testing.assert_close(*map(function, models), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_modules_are_pytorchs_with_another_forward(name):
    ours, theirs = getattr(bagjit.nn, name), getattr(nn, name)
    arguments = (5, 4) if "Embedding" in name else (4,)
    assert issubclass(ours, theirs)
    assert list(inspect.signature(ours.forward).parameters) == list(
        inspect.signature(theirs.forward).parameters
    )
    torch.manual_seed(1)
    state = ours(*arguments).state_dict()
    torch.manual_seed(1)
    assert_same(state, theirs(*arguments).state_dict())


@pytest.mark.parametrize("cls", [bagjit.nn.Embedding, bagjit.nn.EmbeddingBag])
def test_from_pretrained_shares_the_table(cls):
    table = torch.randn(5, 4)
    module = cls.from_pretrained(table)
    assert type(module) is cls
    assert module.weight.data_ptr() == table.data_ptr()
    assert not module(INDICES).requires_grad


def test_module_settings_reach_the_call():
    settings = {"max_norm": 1, "norm_type": 1, "padding_idx": -1, "sparse": True}
    theirs = nn.EmbeddingBag(5, 4, mode="sum", include_last_offset=True, **settings)
    ours = bagjit.convert(copy.deepcopy(theirs))
    inputs = INDICES.flatten(), torch.tensor([0, 2, 6]), torch.randn(6)
    assert_alike(lambda module: module(*inputs), (ours, theirs))
    ours(*inputs).sum().backward()
    assert ours.weight.grad.is_sparse


def test_convert_keeps_identity_ties_and_hooks():
    model = Model().eval()
    modules, parameters, keys = [*model.modules()], [*model.parameters()], [*model.state_dict()]
    calls = []
    handle = model.bags.register_forward_hook(lambda *_: calls.append("forward"))
    model.bags.weight.register_hook(lambda _: calls.append("backward"))

    assert bagjit.convert(bagjit.convert(model)) is model
    assert [type(m).__name__ for m in modules if "bagjit" in type(m).__module__] == NAMES
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == keys
    assert model.head.weight is model.words.weight
    assert not model.bags.training
    model(INDICES).sum().backward()
    handle.remove()
    assert len(operators_run_by(lambda: model(INDICES))) == 4
    assert calls == ["forward", "backward"]


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


class Initialized(nn.Embedding):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


class OtherRMSNorm(nn.Module):
    pass


def unconvertible():
    patched, parametrized = nn.Embedding(5, 4), nn.Embedding(5, 4)
    patched.forward = lambda input: input
    parametrize.register_parametrization(parametrized, "weight", nn.Tanh())
    with FakeTensorMode():
        elsewhere = nn.LayerNorm(4, device="cuda")
    return nn.ModuleList([Scaled(5, 4), patched, parametrized, elsewhere, OtherRMSNorm()])


def types_in(model):
    return [type(module) for module in model.modules()]


def test_convert_says_what_it_leaves_alone_and_warns_if_that_is_all():
    model, skipped = unconvertible(), {}
    before = types_in(model)
    with pytest.warns(UserWarning, match="converted no module: 0 has its own forward.* all 5 "):
        assert types_in(bagjit.convert(model, on_skip=skipped.__setitem__)) == before
    assert skipped == {
        "0": "has its own forward",
        "1": "has its own forward",
        "2": "is parametrized",
        "3": "is on cuda:0, not on the CPU",
        "4": "has the class OtherRMSNorm, which is no subclass of torch.nn.RMSNorm",
    }
    with pytest.warns(UserWarning, match="converted no module: it has no Embedding"):
        bagjit.convert(nn.Linear(2, 2))


@pytest.mark.filterwarnings("error")
def test_convert_is_quiet_when_it_converts_or_has_converted():
    bagjit.convert(unconvertible().append(nn.LayerNorm(4)))
    bagjit.convert(bagjit.convert(Model()))


def test_model_converted_on_the_meta_device_runs_on_the_kernels(models):
    with torch.device("meta"):
        model = bagjit.convert(Model())
    model.load_state_dict(models[1].state_dict(), assign=True)
    assert len(operators_run_by(lambda: model(INDICES))) == 4
    assert_same(model(INDICES), models[0](INDICES))


def test_revert_is_the_inverse_of_convert():
    built = bagjit.nn.EmbeddingBag(5, 4)
    model = nn.ModuleList([Model(), Initialized(5, 4), Scaled(5, 4), built])
    types, contents = types_in(model), [dict(vars(module)) for module in model.modules()]
    assert types_in(bagjit.convert(model)) != types
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert bagjit.revert(twin) is twin
        assert types_in(twin) == types
    assert [vars(module) for module in model.modules()] == contents
    assert operators_run_by(lambda: model[0](INDICES)) == []
    assert types_in(bagjit.revert(model, everything=True)) == [*types[:-1], nn.EmbeddingBag]


def test_repr_shows_which_modules_are_converted():
    model = nn.Sequential(nn.EmbeddingBag(5, 4), Initialized(5, 4), Scaled(5, 4), nn.RMSNorm(4))
    before, after = repr(model), repr(bagjit.convert(model))
    assert ["[bagjit](" in line for line in after.splitlines()[1:-1]] == [True, True, False, True]
    assert after.replace("[bagjit]", "") == before == repr(bagjit.revert(model))


def test_revert_of_a_module_that_was_parametrized_since():
    module = bagjit.convert(nn.Embedding(5, 4))
    parametrize.register_parametrization(module, "weight", nn.Tanh())
    twin = bagjit.revert(copy.deepcopy(module))
    assert isinstance(module, bagjit.nn.Embedding)
    assert_same(twin(INDICES), module(INDICES))
    assert type(parametrize.remove_parametrizations(twin, "weight")) is nn.Embedding


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_pytorchs_quantizer_sees_a_reverted_model():
    def quantized(model):
        config = {nn.EmbeddingBag: torch.ao.quantization.float_qparams_weight_only_qconfig}
        return type(torch.ao.quantization.quantize_dynamic(model, config)[0])

    model = bagjit.convert(nn.Sequential(nn.EmbeddingBag(5, 4)))
    assert quantized(model) is bagjit.nn.EmbeddingBag
    assert quantized(bagjit.revert(model)) is torch.ao.nn.quantized.EmbeddingBag


@pytest.mark.parametrize("name", NAMES)
def test_skip_init_builds_our_modules(name):
    cls = getattr(bagjit.nn, name)
    assert nn.utils.skip_init(cls, *((5, 4) if "Embedding" in name else (4,))).weight.is_cpu


def test_changing_a_norms_input_in_place_says_what_to_write():
    norm, x = bagjit.convert(nn.RMSNorm(4, dtype=BF16)), torch.randn(2, 4, dtype=BF16)
    h = x.requires_grad_() * 1
    h += norm(h)
    with pytest.raises(RuntimeError, match=r"write h = h \+ norm\(h\)"):
        h.sum().backward()
    found, expected = (
        torch.autograd.grad((x + f(x)).sum(), x) for f in (norm, nn.RMSNorm(4, dtype=BF16))
    )
    torch.testing.assert_close(found, expected)


def test_subclass_without_its_own_forward_is_converted_and_pickles():
    module = bagjit.convert(Initialized(5, 4))
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert isinstance(twin, Initialized)
        assert isinstance(twin, bagjit.nn.Embedding)
        twin.reset_parameters()
        assert twin(INDICES).unique().tolist() == [1]


def test_pickle_and_deepcopy_leave_the_optimizer_behind(models):
    model, _ = models
    optimizer = bagjit.optim.SGD(model.parameters())
    model(INDICES).sum().backward()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(twin.bags) is bagjit.nn.EmbeddingBag
        assert_same(twin(INDICES), model(INDICES))
        twin(INDICES).sum().backward()
        assert type(twin.bags.weight.grad) is torch.Tensor
    optimizer.step()


def test_moved_off_the_cpu(models):
    output = models[0].to("meta")(INDICES.to("meta"))
    assert (output.device.type, output.shape) == ("meta", (2, 5))


def gradients_of(model, output, **options):
    return torch.autograd.grad(output.square().sum(), [*model.parameters()], **options)


def test_in_double_precision(models):
    assert_alike(lambda model: gradients_of(model, model.double()(INDICES)), models)


def test_under_torch_func(models):
    def per_sample_gradients(model):
        def loss(parameters, indices):
            return torch.func.functional_call(model, parameters, indices[None]).square().sum()

        parameters = dict(model.named_parameters())
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, INDICES)

    with pytest.warns(UserWarning, match="performance drop"):
        assert_alike(per_sample_gradients, models)


def test_double_backward(models):
    def penalty_gradients(model):
        model.bags.requires_grad_(False)
        parameters = [p for p in model.parameters() if p.requires_grad]
        first = torch.autograd.grad(model(INDICES).square().sum(), parameters, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), parameters)

    torch.testing.assert_close(*map(penalty_gradients, models), rtol=1e-3, atol=1e-2)


def test_double_backward_of_bags_fails_as_pytorchs_does(models):
    assert_alike(lambda model: gradients_of(model, model(INDICES), create_graph=True), models)
    for model in models:
        first = gradients_of(model.bags, model.bags(INDICES), create_graph=True)
        with pytest.raises(RuntimeError, match=r"_embedding_bag.*backward.* not implemented"):
            first[0].sum().backward()


def test_batched_gradients(models):
    def jacobian(model):
        output = model(INDICES)[0]
        return torch.autograd.grad(output, model.words.weight, torch.eye(5), is_grads_batched=True)

    assert_alike(jacobian, models)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_autocast_gives_pytorchs_types(models, dtype):
    def types(model):
        seen = []
        for module in model.to(dtype).modules():
            module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        with torch.autocast("cpu"):
            output = model(INDICES)
        return seen + [gradient.dtype for gradient in gradients_of(model, output)]

    assert types(models[0]) == types(models[1])


def test_inference_mode(models):
    with torch.inference_mode():
        assert_alike(lambda model: model(INDICES.clone()), models)
        table = bagjit.nn.EmbeddingBag(5, 4, max_norm=1.0)
        assert table(INDICES).norm(dim=1).max() <= 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize(
    "capture", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, INDICES)]
)
def test_torchscript_gets_pytorchs_operators(models, capture):
    saved = io.BytesIO()
    torch.jit.save(capture(models[0]), saved)
    assert_same(torch.jit.load(io.BytesIO(saved.getvalue()))(INDICES), models[1](INDICES))


def test_fx_tracing(models):
    assert_alike(lambda model: torch.fx.symbolic_trace(model)(INDICES), models)


def test_activation_checkpointing(models):
    assert_alike(lambda m: gradients_of(m, checkpoint(m, INDICES, use_reentrant=False)), models)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "SparseAdam", "Adagrad"])
def test_pytorchs_optimizers(name):
    def trained(module):
        optimizer = getattr(torch.optim, name)(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            module(INDICES).square().sum().backward()
            optimizer.step()
        return module.weight

    theirs = nn.EmbeddingBag(5, 4, sparse=name in ("SparseAdam", "Adagrad"))
    assert_alike(trained, (bagjit.convert(copy.deepcopy(theirs)), theirs))
