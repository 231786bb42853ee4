"""Trains a two-tower model with sampled negatives, in plain PyTorch and with bagjit's scores.

    python examples/two_tower.py [ratings.csv]

It plots both runs, saves the model in int8, and has two_tower_ranker.cpp rank films for a user. The
file is MovieLens's (Harper and Konstan, ACM TiiS 5(4), 2015, GroupLens); without one the ratings
are generated. It needs matplotlib, pandas and tqdm.
"""

import subprocess
from pathlib import Path

import torch
from dlrm import Run, load_examples, make_parser, positive, train
from dlrm_data import Batch
from torch import Tensor, nn

import bagjit

LEARNING_RATE = 0.05
SHOWN = 10  # films in a ranking


class TwoTowers(nn.Module):
    """A user is the mean of the films that they rated before. A film is its row."""

    def __init__(self, films: int, width: int, negatives: int) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(films, width, mode="mean", sparse=True)
        self.film = nn.Embedding(films, width, sparse=True)
        for table in (self.history, self.film):
            nn.init.normal_(table.weight, std=0.05)
        self.negatives = negatives
        self.sampler = torch.Generator().manual_seed(2)

    def scores(self, candidates: Tensor, users: Tensor) -> Tensor:
        return (self.film(candidates) @ users[..., None])[..., 0]

    def forward(self, batch: Batch) -> Tensor:
        """The loss of picking the film that was rated next from among random ones."""
        shape = len(batch.films), self.negatives
        others = torch.randint(self.film.num_embeddings, shape, generator=self.sampler)
        users = self.history(batch.history, batch.history_starts)
        scores = self.scores(torch.cat([batch.films[:, None], others], dim=1), users)
        return -scores.log_softmax(dim=1)[:, 0].mean()


class TwoTowersWithDot(TwoTowers):
    def scores(self, candidates: Tensor, users: Tensor) -> Tensor:
        return self.film.dot(candidates, users)


def make_runs(*sizes: int) -> list[Run]:
    before = TwoTowers(*sizes)
    after = bagjit.convert(TwoTowersWithDot(*sizes))
    after.load_state_dict(before.state_dict())
    return [
        Run("PyTorch", before, torch.optim.Adagrad(before.parameters(), lr=LEARNING_RATE)),
        Run("bagjit", after, bagjit.optim.Adagrad(after.parameters(), lr=LEARNING_RATE)),
    ]


@torch.no_grad()
def rank(model: nn.Module, history: Tensor, path: Path, ranker: Path) -> None:
    """Prints the best films for one user, from Python and from C++."""
    bagjit.quantize(model.eval(), "int8")
    bagjit.serving.save(path, model)
    scores = model.film.dot(None, model.history(history[None])[0])
    best = scores.index_fill(0, history, -torch.inf).topk(
        min(SHOWN, len(scores) - len(history.unique()))
    )
    print("Python ranks", *best.indices.tolist())
    if not ranker.exists():
        print(f"build {ranker} to rank from C++ too")
        return
    command = [ranker, path, *map(str, history.tolist())]
    print("C++ ranks   ", subprocess.check_output(command, text=True).strip())


def main() -> None:
    parser = make_parser(__doc__, steps=200, batch=512, picture=Path("two_tower.png"))
    parser.add_argument("--negatives", type=positive, default=100)
    parser.add_argument("--model", type=Path, default=Path("two_tower.safetensors"))
    ranker = Path(__file__).parents[1] / "build/examples/two_tower_ranker"
    parser.add_argument("--ranker", type=Path, default=ranker)
    arguments = parser.parse_args()

    examples = load_examples(arguments.ratings)
    torch.manual_seed(0)
    runs = make_runs(int(examples.films.max()) + 1, arguments.width, arguments.negatives)
    train(runs, examples, arguments, held_out=4096)

    history = examples.films[examples.users == 0]
    print(f"the first user rated {len(history)} films, which are numbered from 0 in order of id")
    rank(runs[1].model, history, arguments.model, arguments.ranker)


if __name__ == "__main__":
    main()
