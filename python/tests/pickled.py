"""Every public module and optimizer, as the fixtures in pickles_v0_1_0 hold them.

bagjit 0.1.0 wrote those with `write`. They name this file's classes, so these must stay here.
"""

from pathlib import Path

import torch
from torch import nn

import bagjit

FOLDER = Path(__file__).parent / "fixtures/pickles_v0_1_0"
IDS = torch.tensor([[0, 1, 3], [4, 4, 2]])
FLAT = IDS.flatten(), torch.tensor([0, 2, 3, 3, 6])
TOKENS = torch.tensor([[1.0, 2, 4, 8], [3, -1, 0, 2]])
FORMATS = "int8", "int4", "int2", "int8_tbe", "int4_tbe", "int2_tbe"
OPTIMIZERS = (
    *("SGD", "Adagrad", "RowwiseAdagrad", "Adam"),
    *("PartialRowwiseAdam", "LAMB", "PartialRowwiseLAMB", "LARS"),
)


class UsersBag(nn.EmbeddingBag):
    note = "a bag"


class UsersEmbedding(nn.Embedding):
    note = "an embedding"


class UsersLayerNorm(nn.LayerNorm):
    note = "a norm"


class UsersRMSNorm(nn.RMSNorm):
    note = "a norm"


def four_layers(bag, embedding, layer_norm, rms_norm):
    layers = bag(5, 4, mode="max"), embedding(5, 4, 1), layer_norm(4), rms_norm(4, 0.5)
    for norm in layers[2:]:
        nn.init.normal_(norm.weight)
    return nn.ModuleList(layers)


def every_module():
    names, ours = ("EmbeddingBag", "Embedding", "LayerNorm", "RMSNorm"), bagjit.nn
    bag = nn.EmbeddingBag(5, 4, mode="sum", padding_idx=3)
    quantized = [ours.QuantizedEmbeddingBag.from_float(bag, format) for format in FORMATS]
    row_map = torch.tensor([1, -1, 0, 2, 1], dtype=torch.int32)
    pruned = ours.QuantizedEmbeddingBag.from_packed(quantized[0].weight[:3], row_map=row_map)
    users = UsersBag, UsersEmbedding, UsersLayerNorm, UsersRMSNorm
    rest = [
        ours.EmbeddingBagCollection([quantized[1], bag], [1, 0], output_dtype=torch.bfloat16),
        ours.InputBlock(ours.Embedding(5, 4), *(nn.Embedding(3, 4) for _ in "ps"), nn.LayerNorm(4)),
    ]
    return nn.ModuleDict(
        {
            "built": four_layers(*(getattr(ours, name) for name in names)),
            "converted": bagjit.convert(four_layers(*(getattr(nn, name) for name in names))),
            "subclassed": bagjit.convert(four_layers(*users)),
            "quantized": nn.ModuleList([*quantized, pruned]),
            "rest": nn.ModuleList(rest),
        }
    )


def call(module):
    if isinstance(module, bagjit.nn.EmbeddingBagCollection):
        return module(*FLAT)
    return module(TOKENS if isinstance(module, nn.LayerNorm | nn.RMSNorm) else IDS)


def outputs(model):
    return {name: [call(module).detach() for module in group] for name, group in model.items()}


def optimizer_of(name, parameters):
    first, *others = parameters
    groups = [{"params": [first], "lr": 0.25, "max_row_norm": 2.0}, {"params": others}]
    return getattr(bagjit.optim, name)(groups, lr=0.125, weight_decay=0.01, clip=1.5, seed=7)


def step(optimizer, modules=None):
    """Returns the parameters and their state. Without modules it looks the parameters up itself."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if modules is None:
        results = [bagjit.functional.embedding_bag(IDS, table) for table in parameters]
    else:
        results = map(call, modules)
    sum(result.float().square().sum() for result in results).backward()
    optimizer.step()
    optimizer.zero_grad()
    return [{"value": each.detach(), **optimizer.state[each]} for each in parameters]


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def write():
    """Each file holds objects that have stepped once, and `expected` what they did next."""
    assert bagjit.__version__ == "0.1.0"
    FOLDER.mkdir()
    torch.manual_seed(0)
    model, alone, together = every_module(), {}, {}
    for name in OPTIMIZERS:
        tables = [nn.Parameter(torch.randn(5, 4).to(t)) for t in (torch.float32, torch.bfloat16)]
        alone[name] = optimizer_of(name, tables)
        step(alone[name])
        layers = bagjit.convert(nn.ModuleList([UsersBag(5, 4), nn.Embedding(5, 4, sparse=True)]))
        together[name] = optimizer_of(name, layers.parameters()), layers
        step(*together[name])

    bags = bagjit.nn.EmbeddingBagCollection([nn.EmbeddingBag(5, 4), model["quantized"][0]])
    plan = bagjit.distributed.plan(bags, overrides={0: "replicated"})
    shards = nn.ModuleList([bagjit.distributed.ShardedEmbeddingBagCollection(bags, plan)])
    sharded = bagjit.optim.Adagrad(shards.parameters(), lr=0.25), shards
    step(*sharded)

    files = {"model": model, "optimizers": alone, "together": together, "sharded": sharded}
    for name, contents in files.items():
        torch.save(contents, FOLDER / f"{name}.pt")
    expected = {
        "model": outputs(model),
        "optimizers": {name: step(optimizer) for name, optimizer in alone.items()},
        "together": {name: step(*pair) for name, pair in together.items()},
        "sharded": [call(shards[0]).detach(), step(*sharded)],
    }
    torch.save(expected, FOLDER / "expected.pt")
