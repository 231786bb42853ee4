"""Compares the two kinds of eviction with modulo hashing, in the same memory, on ratings.

    python bench/python/eviction.py [ratings.csv] [--seeds N]

A matrix factorization trains on three streams. In the shuffled ratings old ids keep returning. The
drifting stream is the same twice, the second time with new ids. In the order of time, the model
predicts each batch before it trains on it. The status is 1 if eviction by frequency loses to
hashing on the shuffled ratings at half the capacity.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import numpy as np
import pandas as pd
import torch
from dlrm_data import generate_ratings, read_ratings
from torch import Tensor, nn

import bagjit

WIDTH, EPOCHS, SHUFFLED_BATCH, STREAM_BATCH = 16, 5, 256, 16
ROW_BYTES = 4 * WIDTH + 4  # with rowwise Adagrad's state
MAP_BYTES = {"recency": 32, "frequency": 36}  # for each row, at most


class Modulo(bagjit.nn.EmbeddingBag):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


def table_of(kind: str, memory: int) -> nn.Module:
    if kind == "modulo":
        table = Modulo(memory // ROW_BYTES, WIDTH, mode="sum")
        nn.init.normal_(table.weight, std=0.02)
        return table
    rows = memory // (ROW_BYTES + MAP_BYTES[kind])
    return bagjit.nn.DynamicEmbeddingBag(rows, WIDTH, mode="sum", init_std=0.02, eviction=kind)


class Factorization:
    """`share` is the rows for each id of a map that evicts by recency. Others get its memory."""

    def __init__(self, kind: str, share: float, ids: Tensor, biases: bool) -> None:
        rows = [int(share * len(column.unique())) for column in ids.T]
        memory = [count * (ROW_BYTES + MAP_BYTES["recency"]) for count in rows]
        self.tables = nn.ModuleList(table_of(kind, each) for each in memory)
        self._optimizer = bagjit.optim.RowwiseAdagrad(
            self.tables.parameters(), lr=0.1, weight_decay=0.2
        )
        self._biases = biases

    def errors(self, ids: Tensor, targets: Tensor) -> Tensor:
        users, films = self.tables[0](ids[:, :1]), self.tables[1](ids[:, 1:])
        products = (users * films).sum(1)
        return (products + users[:, 0] + films[:, 1] if self._biases else products) - targets

    def step(self, ids: Tensor, targets: Tensor) -> float:
        """Returns the sum of the squared errors before it."""
        self._optimizer.zero_grad()
        (loss := self.errors(ids, targets).square().sum()).backward()
        self._optimizer.step()
        return loss.item()


def shuffled(ids: Tensor, stars: Tensor, kind: str, share: float, drifts: bool = False) -> float:
    order = torch.randperm(len(stars), generator=torch.Generator().manual_seed(0))
    held_out, training = order.tensor_split([len(order) // 10])
    targets = stars - stars[training].mean()
    cohorts = [~ids, ids] if drifts else [ids]
    model = Factorization(kind, share, torch.cat([each[training] for each in cohorts]), False)
    for cohort, _ in itertools.product(cohorts, range(EPOCHS)):
        for batch in training[torch.randperm(len(training))].split(SHUFFLED_BATCH):
            model.step(cohort[batch], targets[batch])
    model.tables.eval()
    return model.errors(ids[held_out], targets[held_out]).square().mean().sqrt().item()


def in_time(ids: Tensor, stars: Tensor, kind: str, share: float) -> float:
    """With biases, since one pass teaches a product of small values next to nothing."""
    model = Factorization(kind, share, ids, biases=True)
    batches = zip(ids.split(STREAM_BATCH), (stars - stars.mean()).split(STREAM_BATCH), strict=True)
    return (sum(model.step(*batch) for batch in batches) / len(stars)) ** 0.5


def compare(name: str, run: Callable[[str, float], float], share: float, seeds: int) -> list[float]:
    errors = []
    for kind in "recency", "frequency", "modulo":
        results = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            results.append(run(kind, share))
        errors.append(statistics.mean(results))
    print(f"{name:9} {share:16} {errors[0]:9.4f} {errors[1]:11.4f} {errors[2]:8.4f}", flush=True)
    return errors


def tensors_of(ratings: pd.DataFrame) -> tuple[Tensor, Tensor]:
    """The ids are scattered over 64 bits."""
    columns = [pd.util.hash_array(ratings[key].to_numpy()) for key in ("userId", "movieId")]
    stars = torch.tensor(ratings.rating.to_numpy(), dtype=torch.float32)
    return torch.tensor(np.stack(columns, 1)).view(torch.int64), stars


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="default: generated ratings")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ratings = generate_ratings() if options.ratings is None else read_ratings(options.ratings)
    print(f"RMSE of the mean alone: {ratings.rating.std():.4f}")
    print("order     rows for each id   recency   frequency   modulo")
    run = functools.partial(shuffled, *tensors_of(ratings))
    compare("shuffled", run, 1, options.seeds)
    _, frequency, modulo = compare("shuffled", run, 0.5, options.seeds)
    compare("drifting", functools.partial(run, drifts=True), 0.5, options.seeds)
    run = functools.partial(in_time, *tensors_of(ratings.sort_values("timestamp", kind="stable")))
    for share in 0.5, 0.05:
        compare("in time", run, share, options.seeds)
    sys.exit(frequency >= modulo)


main()
