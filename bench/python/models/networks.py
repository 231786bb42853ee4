"""Published models in plain PyTorch, with one module for each table, and data for them.

A network is a `lookups` module, which is its embedding part, and a `head`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dlrm_sizes
import torch
from torch import Tensor, nn
from torch.nn import functional

CLICK_ROWS = tuple(min(rows, 100_000) for rows in dlrm_sizes.ROWS)
PENALIZED_ROWS = tuple(min(rows, 10_000) for rows in CLICK_ROWS)  # every step visits all of them
FIELDS, NUMBERS, WIDTH = len(CLICK_ROWS), 13, 16  # of a click log's sample
TEXT_ROWS, TEXT_WIDTH, TEXT_LENGTH, CLASSES = 1_000_000, 10, 90, 4
L2 = 1e-5


class Batch(NamedTuple):
    ids: tuple[Tensor, ...]  # by feature
    starts: Tensor  # of each feature's bags
    numbers: Tensor
    labels: Tensor


def zipf(rows: int, count: int) -> Tensor:
    """A row's chance falls as 1 / rank. Ranks are scattered over the table, as hashed ids are."""
    ranks = ((rows + 1) ** torch.rand(count, dtype=torch.float64)).long()
    return ranks * 2_654_435_761 % rows


def clicks(size: int, tables: Sequence[int] = CLICK_ROWS) -> Batch:
    ids = tuple(zipf(rows, size) for rows in tables)
    return Batch(ids, torch.arange(size), torch.rand(size, NUMBERS), torch.rand(size).round())


def texts(size: int) -> Batch:
    """Lengths vary but their total does not, so that a compiler may specialize."""
    total = size * TEXT_LENGTH
    cuts = torch.randint(total, (size - 1,)).sort().values
    starts = torch.cat([torch.tensor([0]), cuts])
    ids, labels = zipf(TEXT_ROWS, total), torch.randint(CLASSES, (size,))
    return Batch((ids,), starts, torch.empty(size, 0), labels)


def tables(kind: type, rows: Sequence[int], width: int, **options: object) -> nn.ModuleList:
    weights = (torch.empty(count, width).uniform_(-0.05, 0.05) for count in rows)
    return nn.ModuleList(kind.from_pretrained(w, freeze=False, **options) for w in weights)


def perceptron(*widths: int) -> nn.Sequential:
    pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


class Network(nn.Module):
    def __init__(self, lookups: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.lookups = lookups
        self.head = head

    def forward(self, batch: Batch) -> Tensor:
        """The loss in training, and else the scores."""
        looked_up = self.lookups(batch)
        scores = self.head(batch.numbers, *looked_up[: self.head.inputs])
        if not self.training:
            return scores
        return sum(looked_up[self.head.inputs :], self.head.loss(scores, batch.labels))


class ClickLookups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = tables(nn.EmbeddingBag, CLICK_ROWS, WIDTH, mode="sum")

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        pooled = [bag(ids, batch.starts) for bag, ids in zip(self.bags, batch.ids, strict=True)]
        return (torch.cat(pooled, 1),)


class DlrmHead(nn.Module):
    """Naumov et al. 2019, "Deep Learning Recommendation Model", at its sizes for Criteo Kaggle."""

    inputs = 1
    loss = staticmethod(functional.binary_cross_entropy_with_logits)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tril_indices(FIELDS + 1, FIELDS + 1, -1))
        self.bottom = perceptron(NUMBERS, 512, 256, 64, WIDTH)
        self.top = perceptron(WIDTH + self.pairs.shape[1], 512, 256, 1)

    def forward(self, numbers: Tensor, pooled: Tensor) -> Tensor:
        own = self.bottom(numbers).relu()
        vectors = torch.cat([own, pooled], 1).view(-1, FIELDS + 1, WIDTH)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([own, products], 1))[:, 0]


class FieldLookups(nn.Module):
    """Each field's vector and first-order weight, and then any penalty on the whole tables."""

    def __init__(self, rows: Sequence[int] = CLICK_ROWS, l2: float = 0) -> None:
        super().__init__()
        self.vectors = tables(nn.Embedding, rows, WIDTH)
        self.weights = tables(nn.Embedding, rows, 1)
        self.l2 = l2

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        outputs = tuple(
            torch.cat([table(ids) for table, ids in zip(group, batch.ids, strict=True)], 1)
            for group in (self.vectors, self.weights)
        )
        if not self.l2:
            return outputs
        squares = [table.weight.square().sum() for table in (*self.vectors, *self.weights)]
        return *outputs, self.l2 * torch.stack(squares).sum()


class DeepFmHead(nn.Module):
    """Guo et al. 2017, "DeepFM", without dropout so that the rivals' losses can be compared."""

    inputs = 2
    loss = staticmethod(functional.binary_cross_entropy_with_logits)

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(NUMBERS, 1)
        self.deep = perceptron(FIELDS * WIDTH + NUMBERS, 400, 400, 400, 1)

    def forward(self, numbers: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
        fields = vectors.view(-1, FIELDS, WIDTH)
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        layers = self.linear(numbers) + self.deep(torch.cat([vectors, numbers], 1))
        # Not `sum`: PyTorch 2.14 loses a sparse gradient of one element whose strides are 0.
        return FIELDS * weights.mean(1) + pairs + layers[:, 0]


class TextLookups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = tables(nn.EmbeddingBag, [TEXT_ROWS], TEXT_WIDTH, mode="mean")

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        return (self.bags[0](batch.ids[0], batch.starts),)


class TextHead(nn.Linear):
    """Joulin et al. 2016, "Bag of Tricks": a linear layer on the mean of words and bigrams."""

    inputs = 1
    loss = staticmethod(functional.cross_entropy)

    def forward(self, numbers: Tensor, means: Tensor) -> Tensor:
        return super().forward(means)


class Model(NamedTuple):
    build: Callable[[], Network]
    draw: Callable[[int], Batch]
    optimizer: str  # a class of both torch.optim and bagjit.optim, which takes sparse gradients
    lr: float
    is_penalized: bool = False  # so that its tables' gradients are dense
    only_trains: bool = False  # its inference is another model's


MODELS = {
    "dlrm": Model(lambda: Network(ClickLookups(), DlrmHead()), clicks, "SGD", 0.1),
    "deepfm": Model(lambda: Network(FieldLookups(), DeepFmHead()), clicks, "Adagrad", 1e-3),
    # 52 sparse Embeddings under the rule that costs PyTorch least.
    "deepfm-sgd": Model(
        lambda: Network(FieldLookups(), DeepFmHead()), clicks, "SGD", 0.01, only_trains=True
    ),
    "deepfm-l2": Model(
        lambda: Network(FieldLookups(PENALIZED_ROWS, L2), DeepFmHead()),
        lambda size: clicks(size, PENALIZED_ROWS),
        "Adagrad",
        1e-3,
        is_penalized=True,
        only_trains=True,
    ),
    "fasttext": Model(
        lambda: Network(TextLookups(), TextHead(TEXT_WIDTH, CLASSES)), texts, "SGD", 0.5
    ),
}
