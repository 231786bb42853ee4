"""A call past a limit is refused before its memory is asked for."""

from support import run_python

SCRIPT = """
import resource, torch, bagjit
from bagjit.nn import *

no_columns = torch.zeros(2**31, 0, dtype=int)
repeated = torch.zeros(1, dtype=int).expand(2**31)
bag, rows, few = EmbeddingBag(5, 4), Embedding(5, 4), torch.zeros(1, dtype=int)
calls = [
    lambda: bag(no_columns),
    lambda: EmbeddingBag(5, 4, mode="max")(no_columns),
    lambda: QuantizedEmbeddingBag(5, 4)(no_columns),
    lambda: bag(repeated, few),
    lambda: bag(few, repeated),
    lambda: rows(repeated),
    lambda: EmbeddingBagCollection([bag])(few, lengths=repeated),
    lambda: InputBlock(rows, rows)(repeated[: 2**16, None], repeated[: 2**15]),
]
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, -1))
for call in calls:
    try:
        call()
    except RuntimeError as error:
        print(error)
"""


def test_too_many_bags_or_indices_are_refused_under_a_memory_cap():
    names = ["bags"] * 3 + ["indices", "offsets", "indices", "offsets", "indices"]
    assert run_python("-c", SCRIPT).splitlines() == [
        f"2147483648 {name}: a call takes at most 2147483647" for name in names
    ]
