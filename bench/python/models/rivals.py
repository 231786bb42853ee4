"""The ways to run a network, and the check that they all compute the same."""

import copy
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from networks import Batch, Model, Network
from torch import Tensor, nn

import bagjit

# Of whole steps, and of the embedding part. In the first, a lookup of a large batch moves a weight
# by about its last bit, and PyTorch's sparse SGD rounds after each lookup.
MOVE_TOLERANCES = 0.2, 0.001


class Way(NamedTuple):
    converted: bool = False
    fused: bool = False  # the tables train with bagjit.optim
    compiled: bool = False
    collected: bool = False
    sparse: bool = True


class CollectedLookups(nn.Module):
    """Each list of tables as one collection, on the tensors that its tables would get."""

    def __init__(self, lookups: nn.Module) -> None:
        super().__init__()
        groups = [group for group in lookups.children() if isinstance(group, nn.ModuleList)]
        self.collections = [bagjit.nn.EmbeddingBagCollection(group) for group in groups]
        self.has_bags = isinstance(groups[0][0], nn.EmbeddingBag)

    def forward(self, batch: Batch) -> list[Tensor]:
        starts = [batch.starts] * len(batch.ids) if self.has_bags else None
        return [collection(batch.ids, starts) for collection in self.collections]


class Rival:
    """`part` runs the embedding part of a step, and `whole` all of it."""

    def __init__(self, model: Model, original: Network, way: Way, example: Batch) -> None:
        network = copy.deepcopy(original).requires_grad_(original.training)
        self.tables = list(network.lookups.parameters())
        for module in network.lookups.modules():
            if hasattr(module, "sparse"):
                # PyTorch 2.14 loses a sparse gradient of one element that it adds to a dense one.
                is_safe = not model.is_penalized or module.embedding_dim > 1
                module.sparse = way.sparse and network.training and is_safe
        if way.collected:
            network.lookups = CollectedLookups(network.lookups)
        if way.converted:
            bagjit.convert(network)
        self.part: Callable[[Batch], object] = network.lookups
        self.whole: Callable[[Batch], Tensor] = network
        if way.compiled:
            self.part = torch.compile(self.part, dynamic=False)
            self.whole = torch.compile(self.whole, dynamic=False)
        if network.training:
            with torch.no_grad():
                shapes = [output.shape for output in original.lookups(example)]
            generator = torch.Generator().manual_seed(0)
            gradients = [1e-3 * torch.rand(shape, generator=generator) for shape in shapes]
            self._train(model, network, way, gradients)

    def _train(self, model: Model, network: Network, way: Way, gradients: list[Tensor]) -> None:
        # PyTorch's fused optimizers are its fastest, but take only dense gradients.
        pytorchs, ours = (getattr(each.optim, model.optimizer) for each in (torch, bagjit))
        of_head = pytorchs(network.head.parameters(), lr=model.lr, fused=True)
        if way.fused:
            of_tables = ours(self.tables, lr=model.lr)
            for state in of_tables.state.values():  # its pages come when written, and PyTorch's now
                for tensor in state.values():
                    tensor.zero_()
        else:
            of_tables = pytorchs(
                self.tables, lr=model.lr, fused=model.is_penalized or not way.sparse
            )
        look_up, loss_of = self.part, self.whole

        def part(batch: Batch) -> None:
            torch.autograd.backward(look_up(batch), gradients)
            of_tables.step()
            of_tables.zero_grad()

        def whole(batch: Batch) -> Tensor:
            loss = loss_of(batch)
            loss.backward()
            for optimizer in (of_tables, of_head):
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        self.part, self.whole = part, whole

    def rows(self, batch: Batch) -> Tensor:
        """Those that the batch looks up."""
        pairs = zip(self.tables, batch.ids * (len(self.tables) // len(batch.ids)), strict=True)
        return torch.cat([table.detach()[ids].flatten() for table, ids in pairs])


def require_agreement(rivals: Mapping[str, Rival], batch: Batch) -> None:
    """Three whole steps and one of the embedding part, beside the first rival.

    A loss barely feels the tables, so their movement is compared too.
    """

    def trial(rival: Rival) -> tuple[list[Tensor], tuple[Tensor, Tensor]]:
        start = rival.rows(batch)
        results = [rival.whole(batch) for _ in range(3)]
        middle = rival.rows(batch)
        rival.part(batch)
        return results, (middle - start, rival.rows(batch) - middle)

    (expected, expected_moves), *others = map(trial, rivals.values())
    for name, (actual, moves) in zip(list(rivals)[1:], others, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=1e-4, atol=1e-5, msg=lambda text, name=name: f"{name}: {text}"
        )
        for move, theirs, limit in zip(moves, expected_moves, MOVE_TOLERANCES, strict=True):
            if not (error := (move - theirs).norm()) <= limit * theirs.norm():
                raise AssertionError(
                    f"{name}: the tables' movement is {error / theirs.norm():.1%} off PyTorch's"
                )
