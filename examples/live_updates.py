"""Trains a ranker on ratings, serves it from C++, and updates its tables and layers as it runs.

    python examples/live_updates.py [ratings.csv] [--format int8]

The server is model_server.cpp, which scripts/demo builds.
"""

import argparse
import copy
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import torch
from dlrm_data import generate_ratings, read_ratings
from torch import Tensor, nn

import bagjit

WIDTH, HIDDEN, HISTORY, BATCH = 16, 32, 8, 256
NO_FILM = 0  # pads a short history


class Ratings:
    """Each rating's stars, and its user and film, with their ids scattered over 64 bits."""

    def __init__(self, ratings: pd.DataFrame) -> None:
        users, films = (
            torch.tensor(pd.util.hash_array(ratings[key].to_numpy())).view(torch.int64)
            for key in ("userId", "movieId")
        )
        self.stars = torch.tensor(ratings.rating.to_numpy(), dtype=torch.float32)
        order = torch.randperm(len(users))
        self.held_out, self.training, known = order.tensor_split(
            [len(order) // 10, len(order) * 8 // 10]
        )
        # The histories come from ratings of their own, so that none gives a target away.
        distinct, user_numbers = users.unique(return_inverse=True)
        histories: list[list[int]] = [[] for _ in distinct]
        liked = known[self.stars[known] >= 4]
        for user, film in zip(user_numbers[liked].tolist(), films[liked].tolist(), strict=True):
            histories[user].append(film)
        padded = torch.tensor([(own + [NO_FILM] * HISTORY)[:HISTORY] for own in histories])
        self.ids = {"user": users, "history": padded[user_numbers], "film": films}

    def batch(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: ids[rows] for name, ids in self.ids.items()}


class Ranker(nn.Module):
    """A rating is the dot product of user and film, and what a small network adds to that."""

    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        tables = {
            "users": bagjit.nn.DynamicEmbeddingBag(users, WIDTH, mode="sum", init_std=0.02),
            "films": bagjit.nn.DynamicEmbeddingBag(
                films, WIDTH, mode="mean", padding_idx=NO_FILM, init_std=0.02
            ),
        }
        features = {"user": "users", "history": "films", "film": "films"}
        self.lookups = bagjit.nn.EmbeddingBagCollection(tables, features)
        self.mlp = nn.Sequential(nn.Linear(4 * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
        nn.init.constant_(self.mlp[2].bias, 3.5)

    def forward(self, ids: dict[str, Tensor]) -> Tensor:
        pooled = self.lookups(ids)
        product = pooled[:, :WIDTH] * pooled[:, -WIDTH:]
        return product.sum(1) + self.mlp(torch.cat([pooled, product], 1))[:, 0]

    def attachments(self) -> dict[str, bytes]:
        values = nn.utils.parameters_to_vector(self.mlp.parameters())
        return {"mlp": values.detach().numpy().tobytes()}


def train_an_epoch(model: Ranker, optimizer: torch.optim.Optimizer, data: Ratings) -> None:
    model.train()
    for rows in data.training[torch.randperm(len(data.training))].split(BATCH):
        optimizer.zero_grad()
        (model(data.batch(rows)) - data.stars[rows]).square().sum().backward()
        optimizer.step()
    with torch.no_grad():
        errors = model.eval()(data.batch(data.held_out)) - data.stars[data.held_out]
    print(f"held-out error {errors.square().mean().sqrt():.4f} stars")


def ask(server: subprocess.Popen[str], *words: object) -> str:
    print(*words, file=server.stdin, flush=True)
    answer = server.stdout.readline().strip()
    if not answer or answer.startswith("error"):
        raise ValueError(f"the server answered {answer!r}")
    return answer


@torch.no_grad()
def show_ranking(server: subprocess.Popen[str], model: Ranker, data: Ratings, format: str) -> None:
    """One user and 100 candidates, scored by the server and by a quantized copy of the model."""
    ids = data.batch(data.training[:1].expand(100))
    ids["film"] = data.ids["film"][data.held_out[torch.arange(100) % len(data.held_out)]]
    user, liked, films = ids["user"][0].item(), ids["history"][0].tolist(), ids["film"].tolist()
    version, unknown, *scores = ask(server, "rank", user, "/", *liked, "/", *films).split()
    served = torch.tensor(list(map(float, scores)))
    difference = (served - bagjit.quantize(copy.deepcopy(model), format)(ids)).abs().max()
    print(
        f"  version {int(version):x}: best {served.max():.4f} stars, {unknown} unknown ids, "
        f"at most {difference:.1e} from Python"
    )


def serve(data: Ratings, program: Path, format: str, epochs: int, folder: Path) -> None:
    counts = (len(data.ids[name].unique()) for name in ("user", "film"))
    model = Ranker(*counts)
    tables, rest = bagjit.optim.split_parameters(model)
    optimizer = bagjit.optim.Combined(
        bagjit.optim.RowwiseAdagrad(tables, lr=0.05, weight_decay=0.2), torch.optim.AdamW(rest)
    )
    exporter = bagjit.serving.Exporter(model, format)
    train_an_epoch(model, optimizer, data)
    exporter.save(base := folder / "model.safetensors", attachments=model.attachments())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program, base], **pipes) as server:
        show_ranking(server, model, data, format)
        for number in range(1, epochs):
            train_an_epoch(model, optimizer, data)
            delta = folder / f"delta-{number}.safetensors"
            print(f"  {exporter.save_delta(delta, attachments=model.attachments())} rows changed")
            ask(server, "update", delta)
            show_ranking(server, model, data, format)


def main() -> None:
    server = Path(__file__).parents[1] / "build/examples/model_server"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="default: generated ratings")
    parser.add_argument("--format", default="int8", help="one that bagjit.quantize takes")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--server", type=Path, default=server)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    try:
        path = arguments.ratings
        data = Ratings(generate_ratings() if path is None else read_ratings(path))
        with tempfile.TemporaryDirectory() as folder:
            serve(data, arguments.server, arguments.format, arguments.epochs, Path(folder))
    except (OSError, ValueError) as error:
        raise SystemExit(f"live_updates: {error}") from None


if __name__ == "__main__":
    main()
