"""Trains on ratings with raw ids, serves the model from C++, and updates the running server.

    python examples/live_updates.py [ratings.csv] [--format int8] [--compare-hashing]

The server is model_server.cpp, which scripts/demo builds.
"""

import argparse
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from dlrm_data import generate_ratings, read_ratings
from torch import Tensor, nn

import bagjit

WIDTH, BATCH = 16, 256
ROW_BYTES = 4 * WIDTH + 4  # with rowwise Adagrad's state
MAP_BYTES, COUNTER_BYTES = 32, 8  # what an id map takes for each row, at most


class Ratings:
    """Each rating's user and film, with their ids scattered over 64 bits, and its stars."""

    def __init__(self, ratings: pd.DataFrame) -> None:
        self.ids = torch.tensor(
            np.stack(
                [pd.util.hash_array(ratings[key].to_numpy()) for key in ("userId", "movieId")], 1
            )
        ).view(torch.int64)
        stars = torch.tensor(ratings.rating.to_numpy(), dtype=torch.float32)
        order = torch.randperm(len(stars), generator=torch.Generator().manual_seed(0))
        self.held_out, self.training = order.tensor_split([len(order) // 10])
        self.mean = stars[self.training].mean()
        self.targets = stars - self.mean
        self.distinct = [len(column.unique()) for column in self.ids[self.training].T]


class Model(nn.Module):
    """A rating is the mean plus the dot product of two rows."""

    def __init__(self, users: nn.Module, films: nn.Module) -> None:
        super().__init__()
        self.users, self.films = users, films

    def forward(self, ids: Tensor) -> Tensor:
        return (self.users(ids[:, :1]) * self.films(ids[:, 1:])).sum(1)


class Modulo(bagjit.nn.EmbeddingBag):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


def mapped(rows: int, **options: int) -> nn.Module:
    rows = max(rows, BATCH)  # a step needs room for all its ids
    return bagjit.nn.DynamicEmbeddingBag(rows, WIDTH, mode="sum", init_std=0.02, **options)


def admitting_late(rows: int) -> nn.Module:
    """It gets fewer rows, for the memory that it spends on counters."""
    row_bytes = ROW_BYTES + MAP_BYTES
    return mapped(rows * row_bytes // (row_bytes + COUNTER_BYTES), admit_after=4)


def modulo(rows: int) -> nn.Module:
    """It gets more rows, for the memory that it does not spend on a map."""
    table = Modulo(rows * (ROW_BYTES + MAP_BYTES) // ROW_BYTES, WIDTH, mode="sum")
    nn.init.normal_(table.weight, std=0.02)
    return table


def optimizer_for(model: Model) -> torch.optim.Optimizer:
    return bagjit.optim.RowwiseAdagrad(model.parameters(), lr=0.1, weight_decay=0.2)


def train(model: Model, optimizer: torch.optim.Optimizer, data: Ratings, epochs: int) -> float:
    """Returns the held-out error, in stars."""
    model.train()
    for _ in range(epochs):
        for rows in data.training[torch.randperm(len(data.training))].split(BATCH):
            optimizer.zero_grad()
            (model(data.ids[rows]) - data.targets[rows]).square().sum().backward()
            optimizer.step()
    with torch.no_grad():
        errors = model.eval()(data.ids[data.held_out]) - data.targets[data.held_out]
    return math.sqrt(errors.square().mean())


def serve(data: Ratings, program: Path, format: str, epochs: int) -> None:
    model = Model(*map(mapped, data.distinct))
    optimizer, exporter = optimizer_for(model), bagjit.serving.Exporter(model, format)
    example = data.ids[data.training[:1]]
    with tempfile.TemporaryDirectory() as folder:
        print(f"held-out error {train(model, optimizer, data, 1):.4f}")
        exporter.save(base := Path(folder, "model.safetensors"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([program, base], **pipes) as server:

            def ask(*words: object) -> str:
                print(*words, file=server.stdin, flush=True)
                return server.stdout.readline().strip()

            def show_scores() -> None:
                served = data.mean + float(ask("score", *example[0].tolist()))
                print(
                    f"  server {served:.4f}, trainer {data.mean + model(example).item():.4f} stars"
                )

            show_scores()
            for number in range(1, epochs):
                print(f"held-out error {train(model, optimizer, data, 1):.4f}")
                rows = exporter.save_delta(delta := Path(folder, f"delta-{number}.safetensors"))
                print(f"  {rows} rows changed: {ask('update', delta)}")
                show_scores()


def compare_hashing(data: Ratings, epochs: int) -> None:
    print(f"the mean alone: {data.targets[data.held_out].square().mean().sqrt():.4f}")
    print("rows for each id   id map   admit_after=4   modulo")
    for share in 1, 0.5:
        errors = []
        for make in mapped, admitting_late, modulo:
            torch.manual_seed(0)
            model = Model(*(make(int(share * count)) for count in data.distinct))
            errors.append(train(model, optimizer_for(model), data, epochs))
        print(f"{share:16} {errors[0]:8.4f} {errors[1]:15.4f} {errors[2]:8.4f}")


def main() -> None:
    server = Path(__file__).parents[1] / "build/examples/model_server"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="default: generated ratings")
    parser.add_argument("--format", default="int8")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--server", type=Path, default=server)
    parser.add_argument("--compare-hashing", action="store_true", help="do this and serve nothing")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        path = arguments.ratings
        data = Ratings(generate_ratings() if path is None else read_ratings(path))
        if arguments.compare_hashing:
            compare_hashing(data, arguments.epochs)
        else:
            serve(data, arguments.server, arguments.format, arguments.epochs)
    except (OSError, ValueError) as error:
        raise SystemExit(f"live_updates: {error}") from None


if __name__ == "__main__":
    main()
