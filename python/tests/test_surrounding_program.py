"""What bagjit leaves as it was in the program around it, and compiled autograd."""

import gc
import json

import pytest
import torch
import torch.distributed as dist
from support import run_python
from torch import nn
from torch._dynamo import compiled_autograd
from torch.nn.parallel import DistributedDataParallel

import bagjit
from bagjit.nn import EmbeddingBagCollection, InputBlock

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know", "ignore:a table of shape")

CHANGES_TO_PYTORCH = """
import json, os, sys, threading, warnings
import torch, torch._dynamo, torch._inductor.codegen.common
from torch import nn

def state():
    found = {}
    for home, module in list(sys.modules.items()):
        if home.split(".")[0] != "torch" or home in ("torch.ops", "torch.classes"):
            continue
        classes = [v for v in vars(module).values() if type(v) is type and v.__module__ == home]
        for owner in (module, *classes):
            for name, value in list(vars(owner).items()):
                is_registry = type(value) in (dict, list) or type(value).__name__ == "OrderedDict"
                if is_registry and any(word in name for word in ("hook", "passes", "callback")):
                    found[f"{owner.__name__}.{name}"] = len(value)
                elif callable(value):
                    found[f"{owner.__name__}.{name}"] = id(value)
    return found | {
        "random": torch.get_rng_state().tolist(),
        "threads": (torch.get_num_threads(), threading.active_count()),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "inductor": torch._inductor.config.save_config(),
        "dynamo": torch._dynamo.config.save_config(),
    }

model = nn.Sequential(nn.EmbeddingBag(5, 4), nn.LayerNorm(4))
state()
before = state()
import bagjit
bagjit.convert(model)(torch.tensor([[1]])).sum().backward()
after = state()
print(json.dumps([name for name in before if before[name] != after[name]]))
"""


def test_import_and_convert_leave_no_hook_patch_or_setting():
    assert json.loads(run_python("-c", CHANGES_TO_PYTORCH)) == []


def compiled_backward(loss):
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("_fresh_compiler")
def test_compiled_autograd_trains_a_plain_linear():
    layer = nn.Linear(2, 1)

    def train(input):
        layer(input).sum().backward()

    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(train, backend="aot_eager")(torch.tensor([3.0, 4.0]))
    assert layer.weight.grad.tolist() == [[3, 4]]


class UsedWhole(nn.Module):
    """Its table also has a dense gradient, which backward reaches after the lookup's."""

    def __init__(self, compiles):
        super().__init__()
        self.table = bagjit.nn.EmbeddingBag(9, 4)
        self.look_up = self.table.forward
        if compiles:
            self.look_up = torch.compile(self.look_up, backend="aot_eager")

    def forward(self, ids):
        return self.table.weight.square().sum() + self.look_up(ids)


MODELS = {
    "bag": lambda _: bagjit.nn.EmbeddingBag(9, 4),
    "collection": lambda _: EmbeddingBagCollection([nn.EmbeddingBag(9, 4), nn.EmbeddingBag(9, 2)]),
    "input block": lambda _: InputBlock(nn.Embedding(9, 4), nn.Embedding(2, 4)),
    "tied": lambda _: UsedWhole(False),
    "compiled and tied": UsedWhole,
    "compiled": lambda compiles: torch.compile(
        bagjit.nn.EmbeddingBag(9, 4), backend="aot_eager", disable=not compiles
    ),
}


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("name", MODELS)
def test_a_fused_optimizer_takes_the_same_steps_under_compiled_autograd(name):
    def trained(compiles):
        torch.manual_seed(0)
        model = MODELS[name](compiles)
        optimizer = bagjit.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        for batches in ([[[0, 1]]], [[[2, 3]], [[3, 4]]]):
            optimizer.zero_grad()
            for ids in batches:
                loss = model(torch.tensor(ids)).square().sum().sqrt()
                compiled_backward(loss) if compiles else loss.backward()
            optimizer.step()
        return list(model.parameters())

    torch.testing.assert_close(trained(True), trained(False))


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = bagjit.nn.EmbeddingBag(3, 2)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self):
        return self.scale * 2


def test_a_step_knows_each_wrapper_though_nothing_was_looked_up_under_it(monkeypatch):
    class Wrapper(DistributedDataParallel):
        pass

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for cls in (DistributedDataParallel, DistributedDataParallel, Wrapper):
            model = Unused()
            optimizer = bagjit.optim.SGD(model.parameters(), lr=1, weight_decay=0.5)
            optimizer.step()
            wrapper = cls(model, find_unused_parameters=True)
            wrapper().backward()
            before = model.table.weight.clone()
            model.table.weight.grad = torch.tensor([[0.0, 0], [1, 1], [0, 0]])  # another rank's
            optimizer.step()
            assert (model.table.weight != before).any(1).tolist() == [False, True, False]
    finally:
        dist.destroy_process_group()


def test_collecting_an_optimizer_does_not_disturb_a_walk_through_the_held_tables():
    """The compiler walks through them, and a collection may come at any moment."""
    from bagjit._gradients._holders import held, wants_record

    tables = [torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    optimizers = [bagjit.optim.SGD([table], lr=1) for table in tables]
    for _ in held:
        if optimizers:
            optimizers.clear()
            gc.collect()
    assert not any(map(wants_record, tables))
