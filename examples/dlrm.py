"""Trains a DLRM-style model twice, side by side: in plain PyTorch, and after the switch to bagjit.

    python examples/dlrm.py [ratings.csv]

The file is MovieLens's (Harper and Konstan, ACM TiiS 5(4), 2015, GroupLens); without one the
ratings are generated. It needs matplotlib, pandas and tqdm.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from dlrm_data import Batch, Examples, generate_ratings, read_ratings
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import bagjit

LEARNING_RATE = 0.02


class DLRM(nn.Module):
    def __init__(self, users: int, films: int, width: int, table_dtype: torch.dtype) -> None:
        super().__init__()
        self.user = nn.Embedding(users, width, sparse=True, dtype=table_dtype)
        self.film = nn.Embedding(films, width, sparse=True, dtype=table_dtype)
        self.history = nn.EmbeddingBag(films, width, mode="mean", sparse=True, dtype=table_dtype)
        for table in (self.user, self.film, self.history):
            nn.init.normal_(table.weight, std=0.01)
        self.bottom = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, width))
        self.top = nn.Sequential(nn.Linear(width + 16, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> Tensor:
        """The loss of guessing whether each user liked the film."""
        dense = self.bottom(batch.numbers)
        pooled = self.history(batch.history, batch.history_starts)
        features = torch.stack([dense, self.user(batch.users), self.film(batch.films), pooled], 1)
        interactions = (features @ features.mT).flatten(1)
        logits = self.top(torch.cat([dense, interactions], dim=1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.liked)


@dataclass
class Run:
    name: str
    model: nn.Module
    optimizer: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)

    def step(self, batch: Batch) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.milliseconds.append(1e3 * (time.perf_counter() - start))
        self.losses.append(loss.item())


def make_runs(users: int, films: int, width: int, table_dtype: torch.dtype) -> list[Run]:
    model = DLRM(users, films, width, table_dtype)
    before = Run("PyTorch", model, torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE))

    # The switch is these two lines.
    model = bagjit.convert(copy.deepcopy(model))
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)

    return [before, Run("bagjit", model, optimizer)]


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, time_axes = figure.subplots(1, 2)
    for run, style in zip(runs, ("-", "--"), strict=True):
        loss_axes.plot(run.losses, style, label=run.name)
        time_axes.plot(run.milliseconds, style, label=run.name)
    loss_axes.set(xlabel="step", ylabel="training loss")
    slowest = max(statistics.median(run.milliseconds) for run in runs)
    time_axes.set(xlabel="step", ylabel="whole step, ms", ylim=(0, 2 * slowest))
    loss_axes.legend()
    figure.savefig(path)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def make_parser(description: str, steps: int, batch: int, picture: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="default: generated ratings")
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--batch-size", type=positive, default=batch)
    parser.add_argument("--width", type=positive, default=64)
    parser.add_argument("--plot", type=Path, default=picture)
    return parser


def load_examples(path: Path | None) -> Examples:
    try:
        ratings = read_ratings(path) if path else generate_ratings()
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error}") from None
    return Examples(ratings)


def train(runs: list[Run], examples: Examples, flags: argparse.Namespace, held_out: int) -> None:
    """Trains the runs on the same batches, and prints and plots how they did."""
    torch.sparse.check_sparse_tensor_invariants.disable()  # PyTorch's default, without its warning
    batches = examples.training_batches(flags.steps, flags.batch_size)
    for batch in tqdm(batches, total=flags.steps, unit="step"):
        for run in runs:
            run.step(batch)

    print(f"{'':8} {'median step':>12} {'held-out loss':>14}")
    batch = examples.batch(examples.held_out[:held_out])
    for run in runs:
        with torch.no_grad():
            loss = run.model(batch)
        print(f"{run.name:8} {statistics.median(run.milliseconds):9.2f} ms {loss:14.4f}")
    plot(runs, flags.plot)
    print(f"wrote {flags.plot}")


def compare(build: Callable[..., list[Run]], description: str, default_plot: Path) -> None:
    """Reads the command line, and trains the runs that `build` makes."""
    parser = make_parser(description, steps=100, batch=1024, picture=default_plot)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    flags = parser.parse_args()
    examples = load_examples(flags.ratings)
    users, films = int(examples.users.max()) + 1, int(examples.films.max()) + 1
    print(f"{len(examples.films)} ratings of {films} films by {users} users")
    torch.manual_seed(0)
    runs = build(users, films, flags.width, getattr(torch, flags.dtype))
    train(runs, examples, flags, held_out=100_000)


def main() -> None:
    compare(make_runs, __doc__, Path("dlrm.png"))


if __name__ == "__main__":
    main()
