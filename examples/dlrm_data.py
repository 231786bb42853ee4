"""Turns ratings into the batches that dlrm.py trains on."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

COLUMNS = ["userId", "movieId", "rating", "timestamp"]
LAST_HEADER_LINE = 100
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
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        delimiter, header_line, header = find_header(file)
        columns = [header.index(name.lower()) for name in COLUMNS]
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            parsed = [parse_row(row, columns, len(header)) for row in rows if "".join(row).strip()]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {header_line + rows.line_num}: {error}") from None
    if len(parsed) < 10:
        raise ValueError(f"has {len(parsed)} ratings: must have 10 or more")
    ratings = pd.DataFrame(parsed, columns=COLUMNS)
    for name in "userId", "movieId":  # ids are labels of any length, which sort as numbers do
        labels = sorted(set(ratings[name]), key=lambda label: (len(label), label))
        ratings[name] = pd.Categorical(ratings[name], labels, ordered=True)
    return ratings


def find_header(file: TextIO) -> tuple[str, int, list[str]]:
    """Passes over any title. Returns the delimiter, and the header's line and names."""
    missing = COLUMNS  # from the line that is most like a header
    for number, line in enumerate(itertools.islice(file, LAST_HEADER_LINE), 1):
        if "\0" in line:
            raise ValueError("is not UTF-8 text: save the file as CSV in UTF-8")
        # Spreadsheets save with any of these. The right one is the one that splits the header.
        for delimiter in ",;\t|":
            fields = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
            names = [re.sub(r"[\W_]", "", field).lower() for field in fields]  # as in "User ID"
            counts = {name: names.count(name.lower()) for name in COLUMNS}
            missing = min(missing, [name for name in COLUMNS if not counts[name]], key=len)
            if not missing:
                if twice := [name for name in COLUMNS if counts[name] > 1]:
                    raise ValueError(f"line {number}: two columns are named {twice[0]}")
                return delimiter, number, names
    raise ValueError(f"has no column {missing[0]}: its header must name {', '.join(COLUMNS)}")


def parse_row(row: list[str], columns: list[int], width: int) -> tuple[str, str, float, float]:
    if "".join(row[width:]).strip():
        raise ValueError(f"the row has {len(row)} fields, but the header has {width}")
    fields = [row[column].strip() if column < len(row) else "" for column in columns]
    if "" in fields:
        raise ValueError(f"the {COLUMNS[fields.index('')]} is missing")
    user, film, stars, time = fields
    return parse_id(user), parse_id(film), parse_stars(stars), parse_time(time)


def parse_id(text: str) -> str:
    if "\ufffd" in text:
        raise ValueError(f"the id {text!r} is not UTF-8 text: save the file as CSV in UTF-8")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", text, re.IGNORECASE):
        raise ValueError(f"the id {text!r} has lost digits: save its column as text")
    return re.sub(r"^(\d+)[.,]0$", r"\1", text)


def parse_stars(text: str) -> float:
    stars = as_number(text.replace(",", "."))  # no rating is large enough to group thousands
    if not 0 <= stars <= 5:
        raise ValueError(f"the rating {text!r} must be a number from 0 to 5")
    return stars


def parse_time(text: str) -> float:
    if grouped := re.fullmatch(r"\d{1,3}(\D)\d{3}(\1\d{3})+", text):  # as in 964,982,703
        text = text.replace(grouped[1], "")
    if math.isfinite(seconds := as_number(text)):
        return seconds
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"the timestamp {text!r} must be a plain number, or like 2024-01-31 18:00:00"
        ) from None
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


def as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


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
        self.earlier = torch.tensor(ratings.groupby("userId", observed=True).cumcount().to_numpy())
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
