"""Trains TorchRec's own DLRM twice, side by side: as it comes, and after the switch to bagjit.

    python examples/torchrec_dlrm.py [ratings.csv]

It takes the same ratings and flags as dlrm.py, and needs TorchRec too.
"""

import copy
from pathlib import Path

import torch
from dlrm import LEARNING_RATE, Run, compare
from dlrm_data import Batch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

import bagjit


class Recommender(nn.Module):
    def __init__(self, users: int, films: int, width: int, table_dtype: torch.dtype) -> None:
        super().__init__()
        rows = {"user": users, "film": films, "history": films}
        tables = [
            EmbeddingBagConfig(count, width, name, feature_names=[name], pooling=PoolingType.MEAN)
            for name, count in rows.items()
        ]
        self.dlrm = DLRM(
            EmbeddingBagCollection(tables).to(table_dtype),
            dense_in_features=2,
            dense_arch_layer_sizes=[32, width],
            over_arch_layer_sizes=[64, 1],
        )

    def forward(self, batch: Batch) -> Tensor:
        """The loss of guessing whether each user liked the film."""
        one_each = torch.ones_like(batch.users)
        history_lengths = batch.history_starts.diff(append=torch.tensor([len(batch.history)]))
        features = KeyedJaggedTensor(
            keys=["user", "film", "history"],
            values=torch.cat([batch.users, batch.films, batch.history]),
            lengths=torch.cat([one_each, one_each, history_lengths]),
        )
        logits = self.dlrm(batch.numbers, features).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.liked)


def make_runs(users: int, films: int, width: int, table_dtype: torch.dtype) -> list[Run]:
    model = Recommender(users, films, width, table_dtype)
    before = Run("TorchRec", model, torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE))

    # The switch is these two lines.
    model = bagjit.convert(copy.deepcopy(model))
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)

    return [before, Run("bagjit", model, optimizer)]


def main() -> None:
    compare(make_runs, __doc__, Path("torchrec_dlrm.png"))


if __name__ == "__main__":
    main()
