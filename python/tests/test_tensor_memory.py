"""Tensors whose memory is not their value, as each argument of each call."""

import contextlib
import inspect
import tempfile
from pathlib import Path

import pytest
import torch
from support import assert_same
from torch import nn
from torch.overrides import BaseTorchFunctionMode

import bagjit
from bagjit import functional
from bagjit._extension import _native


def negated(tensor):
    return torch._neg_view(-tensor)


def zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)


def zeros_at_offset(tensor):
    return torch._efficientzerotensor((2, *tensor.shape), dtype=tensor.dtype)[1]


def freed(tensor):
    tensor.untyped_storage().resize_(0)


def one_byte_short(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)


def at_offset(tensor):
    return torch.stack([tensor, tensor])[1].detach()


@pytest.fixture(autouse=True, params=["direct", "as in an older PyTorch", "operators"])
def _path(request):
    _native.connect(direct=request.param != "as in an older PyTorch")
    with BaseTorchFunctionMode() if request.param == "operators" else contextlib.nullcontext():
        yield
    _native.connect()


def arguments():
    generator = torch.Generator().manual_seed(0)
    shapes = {"table": (5, 4), "weights": (6,), "grad": (3, 4), "x": (3, 4), "scale": (4,)}
    given = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return given | {
        "bias": given["scale"].flip(0),
        "indices": torch.tensor([1, 4, 0, 2, 2, 3]),
        "offsets": torch.tensor([0, 2, 3]),
        "lengths": torch.tensor([2, 1, 3]),
        "row_map": torch.tensor([4, 3, -1, 1, 0], dtype=torch.int32),
        "packed": torch.randint(60, (5, 12), generator=generator, dtype=torch.uint8),
    }


def holding(module, table):
    module.weight = nn.Parameter(table)
    return module


def bags(table, mode="sum", **options):
    return holding(bagjit.nn.EmbeddingBag(5, 4, mode=mode, **options), table)


def with_gradients(output, grad, *inputs):
    return output, [found.to_dense() for found in torch.autograd.grad(output, inputs, grad)]


def bag(table, indices, offsets, grad):
    module = bags(table, "max")
    return with_gradients(module(indices, offsets), grad, module.weight)


def sparse_bag(table, indices, offsets, grad):
    module = bags(table, sparse=True)
    return with_gradients(module(indices, offsets), grad, module.weight)


def weighted_bag(table, indices, offsets, weights, grad):
    module, weights = bags(table), nn.Parameter(weights)
    return with_gradients(module(indices, offsets, weights), grad, module.weight, weights)


def rows(table, indices):
    return functional.embedding(indices, table)


def capped_rows(table, indices):
    return functional.embedding(indices, table, max_norm=0.5), table.clone()


def collection(table, indices, lengths, grad):
    module = bagjit.nn.EmbeddingBagCollection([bags(table)])
    return with_gradients(module(indices, lengths=lengths), grad, *module.parameters())


def norm(x, scale, bias, grad):
    x, scale, bias = map(nn.Parameter, (x, scale, bias))
    return with_gradients(functional.layer_norm(x, [4], scale, bias), grad, x, scale, bias)


def input_block(table, offsets, scale, grad):
    tokens = holding(nn.Embedding(5, 4), table)
    block = bagjit.nn.InputBlock(tokens, tokens, norm=holding(nn.RMSNorm(4), scale))
    return with_gradients(block(offsets), grad, *block.parameters())


def fused_step(indices, offsets, weights, grad):
    module = bags(arguments()["table"])
    optimizer = bagjit.optim.SGD(module.parameters(), lr=0.5)
    module(indices, offsets, weights).backward(grad)
    optimizer.step()
    return module.weight


def dense_step(grad):
    parameter = nn.Parameter(torch.ones(3, 4))
    parameter.grad = grad
    bagjit.optim.SGD([parameter], lr=0.5).step()
    return parameter


def quantize(table):
    return bagjit.nn.QuantizedEmbeddingBag.from_float(bags(table), "int8").dequantize()


def quantized_bag(packed, row_map, indices, offsets, weights):
    module = bagjit.nn.QuantizedEmbeddingBag.from_float(bags(torch.ones(5, 4)), "int8")
    module.weight, module.row_map = packed, row_map
    return module(indices, offsets, weights)


def hashed(indices):
    return functional.hash_ids(indices, 1000)


def dynamic(indices, offsets):
    torch.manual_seed(0)
    return bagjit.nn.DynamicEmbeddingBag(8, 4)(indices, offsets)


def export(table):
    with tempfile.TemporaryDirectory() as folder:
        bagjit.serving.save(Path(folder, "model"), nn.ModuleDict({"a": bags(table)}))
        return torch.tensor(list(Path(folder, "model").read_bytes()))


def names_of(call):
    return list(inspect.signature(call).parameters)


def cases_of(*calls):
    return [pytest.param(c, name, id=f"{c.__name__}-{name}") for c in calls for name in names_of(c)]


CASES = cases_of(bag, sparse_bag, weighted_bag, rows, collection, norm, input_block, fused_step)
CASES += cases_of(dense_step, quantize, quantized_bag, hashed, dynamic, export)


def run(call, **changed):
    given = arguments() | changed
    return call(*(given[name] for name in names_of(call)))


@pytest.mark.parametrize(("call", "name"), CASES)
@pytest.mark.parametrize("disguise", [negated, zeros, zeros_at_offset])
def test_a_lazy_tensor_gives_the_result_of_its_values(call, name, disguise):
    lazy = disguise(arguments()[name])
    assert_same(run(call, **{name: lazy}), run(call, **{name: lazy.clone()}))


@pytest.mark.parametrize(("call", "name"), CASES)
@pytest.mark.parametrize("shrink", [freed, one_byte_short])
def test_a_tensor_whose_storage_has_shrunk_is_refused(call, name, shrink):
    tensor = at_offset(arguments()[name])
    shrink(tensor)
    with pytest.raises(RuntimeError, match="storage"):
        run(call, **{name: tensor})


def lenient_list(indices, weights):
    table = bags(torch.ones(5, 4), max_norm=9)
    module = bagjit.nn.EmbeddingBagCollection([table, table], skip_bad_indices=True)
    return module([indices, indices], per_sample_weights=[weights, None])


def clipped_step(grad):
    parameter = nn.Parameter(torch.ones(3, 4))
    parameter.grad = grad
    bagjit.optim.SGD([parameter], lr=1, max_grad_norm=1).step()


@pytest.mark.parametrize(("call", "name"), [*CASES, *cases_of(lenient_list, clipped_step)])
def test_pytorch_copies_no_tensor_whose_storage_is_gone(call, name, request):
    if "older" in request.node.name or torch.__version__ < "2.14":
        pytest.skip("only the operators check a storage there, after Python has made its copies")
    tensor = torch._neg_view(torch.stack([arguments()[name]] * 2, -1)[..., 1])
    freed(tensor)
    with pytest.raises(RuntimeError, match="storage"):
        run(call, **{name: tensor})


@pytest.mark.parametrize("name", ["packed", "row_map", "offsets", "weights"])
def test_a_tensor_on_the_meta_device_gives_no_result_on_the_cpu(name):
    with pytest.raises(RuntimeError, match="meta"):
        run(quantized_bag, **{name: arguments()[name].to("meta")})


def test_the_imaginary_part_of_a_conjugate_is_negative():
    table = torch.tensor([1 + 2j, 3 + 4j]).conj().imag[:, None]
    assert functional.embedding(torch.tensor([0, 1]), table).tolist() == [[-2], [-4]]


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_of_a_sign_is_zero(fused):
    first, second = bags(torch.ones(5, 4)), bags(torch.ones(5, 4))
    optimizer = (bagjit if fused else torch).optim.SGD([first.weight, second.weight], lr=1)
    ids = torch.tensor([[1, 2], [3, 4]])
    torch.cat([first(ids), second(ids)], 1).sgn().sum().backward()
    assert not second.weight.grad.to_dense().any()
    optimizer.step()
    assert (second.weight == 1).all()


@pytest.mark.parametrize("fused", [False, True])
def test_indices_that_are_freed_before_backward_are_refused(fused):
    module, ids = bags(torch.ones(5, 4)), at_offset(torch.tensor([[1, 2], [3, 4]]))
    optimizer = (bagjit if fused else torch).optim.SGD(module.parameters(), lr=1)
    loss = module(ids).sum()
    freed(ids)
    with pytest.raises(RuntimeError, match="storage was resized"):
        loss.backward()
    optimizer.step()
    assert (module.weight == 1).all()


def test_max_norm_shrinks_a_negated_table():
    # PyTorch's fallback would pass too, most of the time, after writing to freed memory.
    assert torch._C._dispatch_has_kernel_for_dispatch_key("bagjit::renorm_", "Negative")
    assert_same(run(capped_rows, table=negated(arguments()["table"])), run(capped_rows))


def repeated(tensor):
    return tensor[:1].expand(tensor.shape) if tensor.ndim else negated(tensor)


def lost(tensor):
    tensor = at_offset(tensor)
    freed(tensor)
    return tensor


UNWRITABLE = [negated, zeros_at_offset, repeated, lost]
CAUSES = "egat|ero ?[tT]ensor|storage|contiguous|overlap|stride"


@pytest.mark.parametrize("disguise", UNWRITABLE)
@pytest.mark.parametrize("name", ["weight", "first_moment", "second_moment", "step"])
def test_a_step_refuses_what_it_cannot_write(name, disguise):
    module, ids = bags(torch.ones(5, 4)), torch.tensor([[1, 2]])
    optimizer = bagjit.optim.Adam(module.parameters())
    module(ids).sum().backward()
    optimizer.step()
    state = optimizer.state[module.weight]
    before = {key: value.clone() for key, value in (state | {"weight": module.weight}).items()}
    if name == "weight":
        gradient, module.weight.grad = module.weight.grad, None
        torch.utils.swap_tensors(module.weight, nn.Parameter(disguise(module.weight.detach())))
        module.weight.grad = gradient
    else:
        state[name] = disguise(state[name])
    with pytest.raises(RuntimeError, match=CAUSES):
        optimizer.step()
    for key, value in (state | {"weight": module.weight}).items():
        assert key == name or torch.equal(value, before[key])


@pytest.mark.parametrize("disguise", UNWRITABLE)
def test_a_dynamic_table_admits_no_id_to_rows_that_it_cannot_write(disguise):
    module = holding(bagjit.nn.DynamicEmbedding(8, 4), disguise(torch.ones(8, 4)))
    with pytest.raises((RuntimeError, ValueError), match=CAUSES):
        module(torch.tensor([7, 9]))
    assert len(module.id_map.ids()) == 0


def test_writes_do_not_reach_a_lazy_clone():
    original = torch.randn(2, 2, 4)
    before = original.clone()
    dynamic = holding(bagjit.nn.DynamicEmbedding(2, 4), original._lazy_clone()[0])
    plain = bags(original._lazy_clone()[1])
    optimizer = bagjit.optim.SGD(plain.parameters(), lr=1)
    for ids in [7, 9], [3, 4]:  # the second pair evicts the first
        dynamic(torch.tensor(ids))
        dynamic.id_map.end_step()
    plain(torch.tensor([[1]])).sum().backward()
    optimizer.step()
    assert_same(original, before)
    assert (dynamic.weight != before[0]).all()
    assert_same(plain.weight[1], before[1, 1] - 1)


def test_an_id_map_whose_storage_is_freed_is_refused():
    module = bagjit.nn.DynamicEmbedding(8, 4)
    module(torch.tensor([7]))
    freed(module.state_dict()["id_map"])
    with pytest.raises(RuntimeError, match="storage"):
        module(torch.tensor([7, 9]))


def test_a_fused_graph_reads_values():
    class Two(nn.Module):
        def forward(self, table, indices):
            return rows(table, indices[:, 0]) + rows(table, indices[:, 1])

    given = arguments()["table"], arguments()["indices"].view(3, 2)
    program = bagjit.fuse_lookups(torch.export.export(Two(), given)).module()
    assert_same(program(*map(negated, given)), Two()(*given))
    with pytest.raises(RuntimeError, match="storage was resized"):
        program(given[0], lost(given[1]))
