"""What is new or changed in 0.3.0's pickles, as fixtures/pickles_v0_3_0.pt holds it.

That release wrote the file with `write`.
"""

import copy
from pathlib import Path

import torch
from support import ROOT
from torch import nn

import bagjit

FILE = Path(__file__).parent / "fixtures/pickles_v0_3_0.pt"
IDS = torch.tensor([[0, 1, 3], [4, 4, 2]])


def trainer():
    """A model with each kind of table, and one optimizer over several for it."""
    dynamic = bagjit.nn.DynamicEmbeddingBag
    members = {
        "plain": nn.EmbeddingBag(5, 4, mode="sum"),
        "counted": dynamic(6, 4, eviction="frequency", admit_after=2, expire_after=9, seed=1),
        "hashed": dynamic(6, 4, hashed=True, seed=2),
        "packed": bagjit.quantize(nn.EmbeddingBag(5, 4), "fp8_e4m3"),
    }
    siblings = bagjit.convert(nn.ModuleList(nn.Embedding(5, 4) for _ in range(2)))
    model = nn.ModuleList([bagjit.nn.EmbeddingBagCollection(members), siblings, nn.Linear(16, 1)])
    tables, rest = bagjit.optim.split_parameters(model)
    ours = bagjit.optim.FTRL(tables[:1], lr=0.5), bagjit.optim.AdamW(tables[1:], lr=0.25)
    return model, bagjit.optim.Combined(*ours, torch.optim.SGD(rest, 0.125, momentum=0.5))


def step(model, optimizer):
    collection, siblings, linear = model
    pooled = collection(dict.fromkeys(collection.feature_names, IDS))
    optimizer.zero_grad()
    (linear(pooled).sum() + (siblings[0](IDS) * siblings[1](IDS)).sum()).backward()
    optimizer.step()
    return copy.deepcopy(dict(model.state_dict()))


def serve(loaded):
    rows, raw = torch.tensor([[2, 3, 4]]), torch.tensor([[70, -9, 5]])
    return loaded({"by position": rows, "zch": raw, "history": raw})


def objects():
    torch.manual_seed(0)
    step(*(pair := trainer()))
    loaded = bagjit.serving.load(ROOT / "test/fixtures/models/ranker.safetensors")
    return {"trainer": pair, "loaded": loaded}


def write():
    assert bagjit.__version__ == "0.3.0"
    expected = [step(*pair) for pair in [objects()["trainer"]] * 2]
    torch.save(objects() | {"expected": expected}, FILE)
