"""Turns ratings into the batches that dlrm.py trains on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

COLUMNS = ["userId", "movieId", "rating", "timestamp"]
HISTORY = 64  # how many of a user's earlier films make up a bag


class Batch(NamedTuple):
    numbers: Tensor
    users: Tensor
    films: Tensor
    history: Tensor
    history_starts: Tensor
    liked: Tensor


def read_ratings(path: Path) -> pd.DataFrame:
    """A MovieLens ratings.csv. Raises ValueError with the cause if it is something else."""
    ratings = pd.read_csv(path, skipinitialspace=True, index_col=False, dtype=str)
    ratings = ratings.rename(columns=str.strip).dropna(how="all")
    if missing := [name for name in COLUMNS if name not in ratings.columns]:
        raise ValueError(
            f"has no column {missing[0]}: its first line must name {','.join(COLUMNS)}, with commas"
        )
    numbers = ratings[COLUMNS].apply(pd.to_numeric, errors="coerce").astype(float)
    for row, column in zip(*np.nonzero(~np.isfinite(numbers.to_numpy())), strict=True):
        value = ratings[COLUMNS].fillna("").iat[row, column]
        raise ValueError(f"rating {row + 1} has {COLUMNS[column]} = {value!r}: must be a number")
    if len(numbers) < 10:
        raise ValueError(f"has {len(numbers)} ratings: must have 10 or more")
    return numbers


def generate_ratings(count: int = 100_000, users: int = 1_000, films: int = 20_000) -> pd.DataFrame:
    """Ratings from hidden tastes, with a few popular films and a long tail."""
    random = np.random.default_rng(0)
    user = random.integers(users, size=count)
    film = (films * random.random(count) ** 3).astype(int)
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(films, 4))
    score = tastes[user, 0] + traits[film, 0] + (tastes[user] * traits[film]).sum(axis=1) / 4
    rating = (3.5 + score).round().clip(1, 5)
    return pd.DataFrame(dict(zip(COLUMNS, (user, film, rating, np.arange(count)), strict=True)))


class Examples:
    """For each rating: the user, the film, the films before it, and whether it got 4 stars."""

    def __init__(self, ratings: pd.DataFrame) -> None:
        ratings = ratings.sort_values(["userId", "timestamp", "movieId"])
        self.users = torch.tensor(pd.factorize(ratings.userId, sort=True)[0])
        self.films = torch.tensor(pd.factorize(ratings.movieId, sort=True)[0])
        self.liked = torch.tensor((ratings.rating >= 4).to_numpy()).float()
        self.earlier = torch.tensor(ratings.groupby("userId").cumcount().to_numpy())
        popularity = self.films.bincount()[self.films]
        self.numbers = torch.stack([self.earlier, popularity], dim=1).log1p() / 5

        order = torch.randperm(len(ratings), generator=torch.Generator().manual_seed(0))
        self.held_out, self.training = order.tensor_split([len(order) // 10])

    def batch(self, rows: Tensor) -> Batch:
        lengths = self.earlier[rows].clamp(max=HISTORY)
        back = torch.arange(1, HISTORY + 1)
        history = self.films[(rows[:, None] - back)[back <= lengths[:, None]]]
        return Batch(
            self.numbers[rows],
            self.users[rows],
            self.films[rows],
            history,
            lengths.cumsum(0) - lengths,
            self.liked[rows],
        )

    def training_batches(self, steps: int, size: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(1)
        for _ in range(steps):
            picks = torch.randint(len(self.training), (size,), generator=generator)
            yield self.batch(self.training[picks])
