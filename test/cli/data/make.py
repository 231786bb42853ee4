"""Writes this folder's files as PyTorch and NumPy users save theirs, with PyTorch's results.

The results are the tensors named `expected.*`, which bagjit-bench must pass over as extras.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
FOLDER = Path(__file__).parent
INDICES = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9, 0, 2, 2, 7])
OFFSETS = torch.tensor([0, 3, 3, 4, 9, 12])


def pool(weight: torch.Tensor, mode: str, **options: object) -> torch.Tensor:
    return functional.embedding_bag(
        INDICES, weight, OFFSETS, mode=mode, include_last_offset=True, **options
    )


def bags() -> Tensors:
    weight = torch.randn(11, 12, requires_grad=True)
    gradient, samples = torch.randn(5, 12), torch.randn(12)
    saved = {"indices": INDICES, "offsets": OFFSETS, "weight": weight, "grad_output": gradient}
    outputs = {mode: pool(weight, mode) for mode in ("sum", "mean", "max")}
    outputs |= {f"padded_{mode}": pool(weight, mode, padding_idx=2) for mode in list(outputs)}
    outputs["weighted"] = pool(weight, "sum", per_sample_weights=samples)
    outputs["by_freq"] = functional.embedding(INDICES, weight, scale_grad_by_freq=True)
    outputs["by_freq"] = torch.stack([b.sum(0) for b in outputs["by_freq"].split([3, 0, 1, 5, 3])])
    for name, output in outputs.items():
        saved[f"expected.{name}.output"] = output
        (saved[f"expected.{name}.grad_weight"],) = torch.autograd.grad(output, weight, gradient)
    saved["expected.none.output"] = weight[INDICES]
    saved["expected.fixed.output"] = functional.embedding_bag(INDICES.view(3, 4), weight)
    saved["expected.bf16.output"] = pool(weight.bfloat16().float(), "sum").bfloat16()

    for name, kind in (("int8", "byte"), ("int4", "4bit"), ("int2", "2bit")):
        packed = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(weight.detach())
        values = getattr(torch.ops.quantized, f"embedding_bag_{kind}_unpack")(packed)
        saved[f"expected.{name}.weight"] = packed
        saved[f"expected.{name}.output"] = pool(values, "sum")

    trained = weight.detach().clone().requires_grad_()
    optimizer = torch.optim.Adagrad([trained], lr=0.1, eps=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        pool(trained, "sum").backward(gradient)
        optimizer.step()
    return saved | {
        "expected.adagrad.weight": trained,
        "samples": samples,
        "mask": torch.tensor([True, False, True]),
        "step": torch.tensor(7),
        "fp8": torch.ones(3).to(torch.float8_e4m3fn),
        "nothing": torch.zeros(0, 4),
    }


def with_gradients(name: str, output: torch.Tensor, saved: Tensors) -> Tensors:
    leaves = {key: tensor for key, tensor in saved.items() if tensor.requires_grad}
    gradients = torch.autograd.grad(
        output, list(leaves.values()), saved["grad_output"], retain_graph=True, allow_unused=True
    )
    return {f"expected.{name}.output": output} | {
        f"expected.{name}.grad_{key}": gradient
        for key, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None
    }


def norms() -> Tensors:
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 10), 10, 10))
    saved = {"input": x, "weight": weight, "bias": bias, "grad_output": torch.randn(2, 3, 10)}
    layer = functional.layer_norm(x, (10,), weight, bias)
    rms = functional.rms_norm(x, (10,), weight, 0.5) + bias
    return saved | with_gradients("layer", layer, saved) | with_gradients("rms", rms, saved)


def block() -> Tensors:
    shapes = {"weight": (11, 10), "position_weight": (6, 10), "segment_weight": (2, 10)}
    shapes |= {"norm_weight": (10,), "norm_bias": (10,)}
    saved = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    saved["indices"] = INDICES.view(3, 4)
    saved["segment_indices"] = torch.randint(2, (3, 4))
    saved["grad_output"] = torch.randn(3, 4, 10)
    total = functional.embedding(saved["indices"], saved["weight"], padding_idx=2)
    total = total + saved["position_weight"][:4] + saved["segment_weight"][saved["segment_indices"]]
    layer = functional.layer_norm(total, (10,), saved["norm_weight"], saved["norm_bias"])
    return saved | with_gradients("layer", layer, saved) | with_gradients("none", total, saved)


def numpy_defaults() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    weight, gradient = random.normal(size=(11, 4)), random.normal(size=(5, 4))
    table = torch.tensor(weight, requires_grad=True)
    output = pool(table, "sum")
    output.backward(torch.tensor(gradient))
    return {
        "indices": INDICES.numpy().astype(np.uint32),
        "offsets": OFFSETS.numpy(),
        "weight": weight,
        "grad_output": gradient,
        "expected.sum.output": output.detach().numpy(),
        "expected.sum.grad_weight": table.grad.numpy(),
        "expected.sgd.weight": (weight - 0.5 * table.grad.numpy()).astype(np.float32),
    }


def main() -> None:
    torch.manual_seed(0)
    for make in (bags, norms, block):
        tensors = {name: tensor.detach().contiguous().clone() for name, tensor in make().items()}
        path = FOLDER / f"torch_{make.__name__}.safetensors"
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt", "version": "2"})
    safetensors.numpy.save_file(numpy_defaults(), FOLDER / "numpy.safetensors")


if __name__ == "__main__":
    main()
