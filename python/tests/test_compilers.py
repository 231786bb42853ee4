"""The main modules through Inductor, AOTInductor and ONNX, in every run of the tests.

A compiler costs seconds for each graph, so the modules share one. test_capture.py has each cell
by itself, marked slow.
"""

import pytest
import torch
from test_capture import MODELS, WAYS, assert_replays, batch, manual

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
COMPILERS = [
    pytest.param(*way.values, id=way.id)
    for way in WAYS
    if way.id in ("inductor", "AOTInductor", "ONNX")
]
ROWS = [
    "`EmbeddingBag`",
    "`Embedding`",
    "`LayerNorm`",
    "`RMSNorm`",
    "`InputBlock`",
    "`QuantizedEmbeddingBag`",
    "`QuantizedEmbedding`",
    "either with `hashed=True`",
    "`EmbeddingBagCollection`",
    "with a quantized table",
]


class Together(torch.nn.ModuleList):
    def forward(self, indices, offsets, weights, ids, x):
        return tuple(each for part in self for each in part(indices, offsets, weights, ids, x))


@pytest.mark.parametrize(("column", "capture"), COMPILERS)
def test_the_main_modules_give_eagers_results(column, capture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    model = Together(MODELS[row]() for row in ROWS if manual()[row][column] == "yes")
    assert len(model) >= len(ROWS) - 1
    assert_replays(capture, model, batch(3, 4))
