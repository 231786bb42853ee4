"""Imports bagjit once for each private name of PyTorch, as if PyTorch lacked that one.

Prints, as JSON, what became of each feature: "same", "refused", or what went wrong.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import pkgutil
import runpy
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, and it is too slow for each child
from torch import nn

SOURCE = Path(importlib.util.find_spec("bagjit").origin).parent / "_pytorch/_torch_private.py"
IDS = [[1, 2], [3, 1]]


def trained(model, optimizer, call=None):
    for _ in range(2):
        optimizer.zero_grad()
        (model if call is None else call)(torch.tensor(IDS)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def lookup(bagjit):
    model = bagjit.convert(nn.Sequential(nn.EmbeddingBag(5, 4), nn.RMSNorm(4)))
    return trained(model, torch.optim.SGD(model.parameters(), lr=0.1))


def fused_optimizer(bagjit):
    model = bagjit.nn.EmbeddingBag(5, 4)
    return trained(model, bagjit.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1))


def siblings(bagjit):
    tables = bagjit.convert(nn.ModuleList(nn.Embedding(5, 4, sparse=True) for _ in range(2)))
    optimizer = torch.optim.SGD(tables.parameters(), lr=0.1)
    for _ in range(2):
        sum(table(torch.tensor(IDS)) for table in tables).square().sum().backward()
        optimizer.step()
    return tables[1].weight


def sparse_gradient(bagjit):
    model = nn.EmbeddingBag(5, 4, sparse=True)
    model(torch.tensor(IDS)).sum().backward()
    bagjit.optim.SGD(model.parameters(), lr=0.1).step()
    return model.weight


def gradient_tools(bagjit):
    model = bagjit.nn.EmbeddingBag(5, 4)
    optimizer = bagjit.optim.SGD(model.parameters(), lr=0.1)
    scaler, seen = torch.amp.GradScaler("cpu"), []
    model.weight.register_hook(lambda gradient: seen.append(gradient.double().isnan().any()))
    scaler.scale(model(torch.tensor(IDS)).sum()).backward()
    scaler.step(optimizer)
    optimizer.zero_grad(set_to_none=False)
    return model.weight + model.weight.grad.sum() + len(seen)


def hooked_collection(bagjit):
    model = bagjit.nn.EmbeddingBagCollection([nn.EmbeddingBag(5, 4), nn.EmbeddingBag(5, 2)])
    model.tables[0].register_forward_hook(lambda module, inputs, output: -output)
    return model(torch.tensor(IDS))


def input_block(bagjit):
    block = bagjit.nn.InputBlock(nn.Embedding(5, 4), nn.Embedding(2, 4), norm=nn.LayerNorm(4))
    return block(torch.tensor(IDS))


def jagged(bagjit):
    ids = torch.nested.nested_tensor_from_jagged(torch.arange(4), torch.tensor([0, 1, 4]))
    return bagjit.nn.Embedding(5, 4)(ids).values()


def transforms(bagjit):
    table = torch.randn(5, 4)

    def pool(table):
        return bagjit.functional.embedding(torch.tensor(IDS), table)

    return torch.func.jvp(pool, (table,), (table + 1,))[1]


def quantized(bagjit):
    table = nn.EmbeddingBag(5, 4)
    table.register_forward_hook(lambda module, inputs, output: -output)
    return bagjit.nn.QuantizedEmbeddingBag.from_float(table)(torch.tensor(IDS))


def dynamic(bagjit):
    model = bagjit.nn.DynamicEmbeddingBag(5, 4)
    return trained(model, bagjit.optim.SGD(model.parameters(), lr=0.1))


def exported(bagjit):
    model, ids = bagjit.nn.EmbeddingBag(5, 4), torch.tensor(IDS)
    return bagjit.fuse_lookups(torch.export.export(model, (ids,))).module()(ids)


def compiled(bagjit):
    model = bagjit.nn.EmbeddingBag(5, 4)
    optimizer = bagjit.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    return trained(model, optimizer, torch.compile(model, backend="aot_eager"))


EAGER = [lookup, fused_optimizer, sparse_gradient, gradient_tools, hooked_collection, input_block]
EAGER += [jagged, transforms, quantized, dynamic, siblings]


@contextlib.contextmanager
def resolving_with(resolve):
    original, pkgutil.resolve_name = pkgutil.resolve_name, resolve
    yield
    pkgutil.resolve_name = original


def every_name():
    def absent(name):
        raise AttributeError(name)

    with resolving_with(absent):
        private = runpy.run_path(SOURCE)
    return list(dict.fromkeys([*private["missing"], *private["INDUCTOR_NAMES"]]))


def results_without(name, features):
    """Hides the name from bagjit alone: a PyTorch without it would not use it either."""
    owner, _, attribute = name.partition("().")
    resolve = pkgutil.resolve_name

    def resolve_others(wanted):
        if wanted != owner:
            return resolve(wanted)
        if not attribute:
            raise AttributeError(wanted)
        instance = resolve(owner)()
        delattr(instance, attribute)
        return lambda: instance

    results = {}
    with resolving_with(resolve_others):
        bagjit = importlib.import_module("bagjit")
        for feature in features:
            torch.manual_seed(0)
            try:
                results[feature.__name__] = feature(bagjit).flatten().tolist()
            except Exception as error:
                is_named = name.replace(":", ".") in str(error)
                results[feature.__name__] = "refused" if is_named else repr(error)
    return results


def in_child(name, features):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(results_without(name, features)).encode())
        except BaseException as error:
            os.write(writer, json.dumps({"import": repr(error)}).encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text or '{"process": "crashed"}')


def verdict(result, expected):
    if isinstance(result, str):
        return result
    is_close = torch.allclose(torch.tensor(result), torch.tensor(expected), atol=1e-5)
    return "same" if is_close else f"{result} in place of {expected}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    features = [exported, compiled] if sys.argv[1] == "captured" else EAGER
    torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))  # its first call is slow
    expected = in_child("no:name", features)
    report = {
        name: {f: verdict(found, expected.get(f)) for f, found in in_child(name, features).items()}
        for name in sys.argv[2:] or every_name()
    }
    print(json.dumps(report))
