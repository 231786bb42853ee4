"""Times a converted EmbeddingBagCollection beside TorchRec's, on DLRM-v2's 26 features.

    python bench/python/beside_torchrec.py [SUITE]...

The indices are Zipf. Every call gets a new KeyedJaggedTensor, which has cached nothing yet. A ratio
is the median over the rounds, and one that misses its target makes the exit status 1.
"""

import argparse
import copy
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torchrec
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from dlrm_sizes import ADAGRAD, BAG_LENGTHS, ROWS, WIDTH
from timing import interleave, ratio

NAMES = [f"f{number}" for number in range(len(ROWS))]
NARROW_WIDTH = 16
BATCH_SIZES = 32, 2048
LOOKUPS_DRAWN = 4_000_000  # ahead of the timing, so that few batches come twice

Call = Callable[[KeyedJaggedTensor], object]
Draw = Callable[[], KeyedJaggedTensor]


class Line(NamedTuple):
    label: str
    ours: Call
    theirs: Call
    draw: Draw
    target: float | None


def configs(rows: Sequence[int], width: int) -> list[torchrec.EmbeddingBagConfig]:
    return [
        torchrec.EmbeddingBagConfig(count, width, f"t_{name}", feature_names=[name])
        for name, count in zip(NAMES, rows, strict=True)
    ]


def zipf(rows: int, shape: tuple[int, int]) -> Tensor:
    """Exponent 1, with the popular rows scattered over the table."""
    ranks = ((rows + 1) ** torch.rand(shape, dtype=torch.float64)).long() - 1
    return torch.randperm(rows)[ranks]


def batches(rows: Sequence[int], size: int, narrow: bool = False, shuffled: bool = False) -> Draw:
    order = torch.randperm(len(NAMES)).tolist() if shuffled else range(len(NAMES))
    longest = [3 if narrow else BAG_LENGTHS[feature] for feature in order]
    count = min(512, LOOKUPS_DRAWN // (size * sum(longest)))
    drawn = [zipf(rows[f], (count, size * most)) for f, most in zip(order, longest, strict=True)]
    arrays = []
    for number in range(count):
        lengths = torch.tensor(longest)[:, None].repeat(1, size)
        if narrow:
            lengths.random_(1, 4)
        used = zip(drawn, lengths.sum(1).tolist(), strict=True)
        arrays.append((torch.cat([own[number, :n] for own, n in used]), lengths.view(-1).int()))
    keys, turns = [NAMES[feature] for feature in order], itertools.cycle(arrays)

    def draw() -> KeyedJaggedTensor:
        values, lengths = next(turns)
        return KeyedJaggedTensor(keys, values, lengths=lengths)

    return draw


def forward_lines(rows: Sequence[int], narrow: bool) -> Iterator[Line]:
    theirs = torchrec.EmbeddingBagCollection(configs(rows, NARROW_WIDTH if narrow else WIDTH))
    ours = bagjit.convert(copy.deepcopy(theirs))
    for size, target in zip(BATCH_SIZES, (6, None) if narrow else (4, 2), strict=True):
        label = f"forward{', narrow' * narrow}, batch {size}"
        draw = batches(rows, size, narrow)
        features = draw()
        with torch.inference_mode():
            torch.testing.assert_close(ours(features).values(), theirs(features).values())
            yield Line(label, ours, theirs, draw, target)
            yield Line(
                f"{label}, keys shuffled", ours, theirs, batches(rows, size, narrow, True), None
            )
        yield Line(f"{label}, with autograd", ours, theirs, draw, None)


def stepper(model: torch.nn.Module, optimizer: torch.optim.Optimizer, width: int) -> Call:
    gradients = {size: torch.randn(size, len(NAMES) * width) for size in BATCH_SIZES}

    def step(features: KeyedJaggedTensor) -> None:
        pooled = model(features).values()
        pooled.backward(gradients[len(pooled)])
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_lines(
    rows: Sequence[int], rival: str, target: float | None, narrow: bool = False
) -> Iterator[Line]:
    """The rival is unsharded as it comes, unsharded with its tables made sparse, or fused."""
    width = NARROW_WIDTH if narrow else WIDTH
    if rival == "fused":
        model = FusedEmbeddingBagCollection(configs(rows, width), torch.optim.Adagrad, ADAGRAD)
        theirs = stepper(model, model.fused_optimizer(), width)
    else:
        model = torchrec.EmbeddingBagCollection(configs(rows, width))
        for table in model.embedding_bags.values():
            table.sparse = rival == "sparse"
        theirs = stepper(model, torch.optim.Adagrad(model.parameters(), **ADAGRAD), width)
    model = bagjit.convert(torchrec.EmbeddingBagCollection(configs(rows, width)))
    optimizer = bagjit.optim.Adagrad(model.parameters(), **ADAGRAD)
    for state in optimizer.state.values():  # its pages come when written, and TorchRec's at once
        state["second_moment"].zero_()
    ours = stepper(model, optimizer, width)
    for size in BATCH_SIZES:
        label = f"step{', narrow' * narrow}, batch {size}, beside {rival}"
        yield Line(label, ours, theirs, batches(rows, size, narrow), target)


def measure(line: Line, seconds: float) -> bool:
    """Whether it meets its target."""
    rivals = {"bagjit": line.ours, "TorchRec": line.theirs}
    for rival in rivals.values():
        rival(line.draw())
    samples = interleave(rivals, line.draw, 5, seconds)
    times = "".join(f"{1e3 * statistics.median(own):12.3f}" for own in samples.values())
    speedup = ratio(samples["TorchRec"], samples["bagjit"])
    met = line.target is None or speedup >= line.target
    target = "" if line.target is None else f"{line.target:7}x" + "  MISSED" * (not met)
    print(f"{line.label:44}{times}{speedup:8.1f}x{target}", flush=True)
    return met


def main() -> None:
    suites = {
        "forward": lambda rows: forward_lines(rows, narrow=False),
        "narrow": lambda rows: forward_lines(rows, narrow=True),
        "unsharded": lambda rows: training_lines(rows, "unsharded", 8),
        "sparse": lambda rows: training_lines(rows, "sparse", None),
        "fused": lambda rows: training_lines(rows, "fused", 3),
        "narrow-fused": lambda rows: training_lines(rows, "fused", 3, narrow=True),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; default: all")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rows", type=int, default=200_000, help="the most that a table has")
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - suites.keys():
        parser.error(f"{name} is no suite")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()  # PyTorch's default, without its warning

    rows = [min(count, arguments.rows) for count in ROWS]
    print(f"TorchRec {torchrec.__version__}, {arguments.threads} thread(s), {sum(rows):,} rows")
    print(f"{'':44}{'bagjit, ms':>12}{'TorchRec':>12}{'ratio':>9}{'target':>8}")
    lines = itertools.chain.from_iterable(suites[name](rows) for name in arguments.suites or suites)
    met = list(map(measure, lines, itertools.repeat(arguments.seconds)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
