import copy
import random

import pytest
import torch
from support import BF16, FP32, FP64, TRAINED_TYPES, assert_rounded_once, assert_same, leaf
from torch import nn
from torch.nn import functional as pytorch

import bagjit
from bagjit import functional as ours


def sizes_of_terms(name, input, weight, grad):
    """Bounds on what is added up in the output and the gradients of input, weight and bias."""
    centred = input - input.mean(-1, keepdim=True) if name == "layer_norm" else input
    inverse = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    unit, weighted = (centred * inverse).abs() + 1, (grad * weight).abs()
    through = inverse * (weighted + unit * (weighted * unit).mean(-1, keepdim=True))
    return unit * weight.abs() + 4, through, (grad.abs() * unit).sum(0), grad.abs().sum(0)


@pytest.mark.parametrize("seed", range(80))
def test_norms_follow_pytorch_in_fp64(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    name, dtype = pick(["layer_norm", "rms_norm"]), pick(TRAINED_TYPES)
    outer, shape = pick([(), (7,), (2, 3)]), pick([(1,), (5,), (3, 11), (768,), (16_384,)])
    spread, mean = pick([(1, 0), (1, 1000), (0, 3)])
    input = (spread * torch.randn(*outer, *shape, 2) + mean).to(dtype)[..., 0]
    grad = torch.randn(input.shape).to(dtype)
    count = pick([0, 1, 2] if name == "layer_norm" else [0, 1])
    parameters = torch.randn(count, *shape).to(pick([dtype, FP32])).unbind()

    def run(library, leaves):
        output = getattr(library, name)(leaves[0], shape, *leaves[1:], eps=1e-5)
        return output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))

    found = run(ours, [t.detach().requires_grad_() for t in (input, *parameters)])
    exact = run(pytorch, [leaf(t, FP64) for t in (input, *parameters)])
    width = torch.Size(shape).numel()
    weight = parameters[0] if parameters else torch.ones(shape)
    terms = sizes_of_terms(name, *(t.double().reshape(-1, width) for t in (input, weight, grad)))
    assert [t.dtype for t in found] == [t.dtype for t in (input, input, *parameters)]
    for actual, expected, size in zip(found, exact, terms, strict=False):
        # Each of 16 lanes adds up width / 16 terms, so the error grows with the width.
        assert_rounded_once(actual, expected, size.view(expected.shape) * (1 + width / 2048))


@pytest.mark.parametrize("dtype", TRAINED_TYPES)
def test_default_eps_of_rms_norm_is_pytorchs(dtype):
    input = torch.full((1, 4), 1e-3, dtype=dtype)
    torch.testing.assert_close(ours.rms_norm(input, [4]), pytorch.rms_norm(input, [4]))


def test_bias_alone_and_no_rows():
    input, bias = leaf(torch.ones(0, 3)), leaf(torch.ones(3))
    ours.layer_norm(input, [3], None, bias).sum().backward()
    assert (input.grad.shape, bias.grad.tolist()) == ((0, 3), [0, 0, 0])


@pytest.mark.parametrize(
    "input", [torch.randn(2, 65_537), torch.randn(2, 3).double(), torch.ones(2, 0)]
)
def test_inputs_beyond_the_kernels_go_to_pytorch(input):
    assert_same(ours.layer_norm(input, input.shape[1:]), pytorch.layer_norm(input, input.shape[1:]))


def test_bad_shapes():
    with pytest.raises(RuntimeError, match=r"input has shape \[2, 3\]: must end in"):
        ours.layer_norm(torch.ones(2, 3), [2])
    with pytest.raises(RuntimeError, match=r"weight has shape \[6\]"):
        ours.rms_norm(torch.ones(2, 3), [2, 3], torch.ones(6))


IDS = torch.tensor([[3, 0, 3, 7], [1, 1, 2, 0]])
NORMS = {
    "none": lambda: None,
    "layer": lambda: nn.LayerNorm(40),
    "rms": lambda: nn.RMSNorm(40, 1e-5),
}


def make_block(norm="layer", segments=True, **options):
    return bagjit.nn.InputBlock(
        nn.Embedding(9, 40, padding_idx=0, **options),
        nn.Embedding(6, 40),
        nn.Embedding(2, 40) if segments else None,
        NORMS[norm](),
    )


def unfused(block, ids, positions=None, segments=None):
    total = block.tokens(ids) + block.positions(torch.arange(4) if positions is None else positions)
    if block.segments is not None:
        total = total + block.segments(torch.zeros_like(ids) if segments is None else segments)
    return total if block.norm is None else block.norm(total)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", TRAINED_TYPES)
@pytest.mark.parametrize("more_ids", [(), (IDS % 6,), (torch.tensor([[5, 4, 3, 2]]), IDS % 2)])
def test_input_block_is_rounded_once(norm, dtype, more_ids):
    block = make_block(norm, segments=len(more_ids) != 1).to(dtype)
    exact, grad = copy.deepcopy(block).double(), torch.randn(2, 4, 40).to(dtype)
    output, expected = block(IDS, *more_ids), unfused(exact, IDS, *more_ids)
    output.backward(grad)
    expected.backward(grad.double())
    assert output.dtype == dtype
    assert_rounded_once(output, expected, terms=4)
    for parameter, twin in zip(block.parameters(), exact.parameters(), strict=True):
        assert_rounded_once(parameter.grad, twin.grad, terms=16)


@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"scale_grad_by_freq": True}, {"max_norm": 1}, {"_freeze": True}]
)
def test_input_block_obeys_its_modules_settings(options):
    block = make_block(**options)
    twin, grad = copy.deepcopy(block), torch.randn(2, 4, 40)
    block(IDS).backward(grad)
    unfused(twin, IDS).backward(grad)
    assert getattr(block.tokens.weight.grad, "is_sparse", False) == ("sparse" in options)
    found, expected = (
        [(p, None if p.grad is None else p.grad.to_dense()) for p in module.parameters()]
        for module in (block, twin)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("norm", NORMS)
def test_input_block_trains_with_a_fused_optimizer(norm):
    def trained(block, forward, optim):
        torch.manual_seed(1)
        optimizer = optim.SGD(block.parameters(), lr=0.1)
        for _ in range(3):
            block.zero_grad()
            forward(block, IDS).backward(torch.randn(2, 4, 40))
            optimizer.step()
        return block.state_dict()

    block = make_block(norm)
    expected = trained(copy.deepcopy(block), unfused, torch.optim)
    torch.testing.assert_close(trained(block, nn.Module.__call__, bagjit.optim), expected)
    assert type(block.tokens.weight.grad) is not torch.Tensor


def test_input_block_rounds_stochastically():
    tables = (nn.Embedding.from_pretrained(torch.ones(64, 64), freeze=False) for _ in range(2))
    block = bagjit.nn.InputBlock(*tables).to(BF16)
    optimizer = bagjit.optim.SGD(block.parameters(), lr=2**-10)
    block(torch.arange(64)).sum().backward()
    optimizer.step()
    for table in block.parameters():  # five standard deviations
        assert (table != 1).float().mean().item() == pytest.approx(0.25, abs=0.034)


@pytest.mark.parametrize("norm", NORMS)
def test_input_block_in_double_backward(norm):
    def second_order(output):
        first = torch.autograd.grad(output.pow(3).mean(), block.tokens.weight, create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), [*block.parameters()])

    block = make_block(norm)
    torch.testing.assert_close(second_order(block(IDS)), second_order(unfused(block, IDS)))


def test_input_block_calls_modules_that_it_cannot_stand_for():
    block = make_block()
    block.tokens.register_forward_hook(lambda module, ids, output: 3 * output)
    assert_same(block(IDS), unfused(block, IDS))
    block = make_block().double()
    assert_same(block(IDS), unfused(block, IDS))
    assert block.to("meta")(IDS.to("meta")).shape == (2, 4, 40)


def test_input_block_refuses_bad_input():
    with pytest.raises(IndexError, match=r"\[6\] = 6: must be in \[0, 6\)"):
        make_block()(torch.zeros(7, dtype=int))
    with pytest.raises(ValueError, match="no segments"):
        make_block(segments=False)(IDS, segment_ids=IDS)
    with pytest.raises(ValueError, match="positions has a width of 3"):
        bagjit.nn.InputBlock(nn.Embedding(2, 4), nn.Embedding(2, 3))
