"""Imports, threads and forks."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BF16, assert_same, run_python
from torch.utils.data import DataLoader

import bagjit


def large_results():
    """Calls that are large enough to use every thread, on inputs that need no random numbers."""
    values = (torch.arange(2000 * 96) * 7919 % 1009 / 512 - 1).view(2000, 96)
    model = torch.nn.Sequential(
        bagjit.nn.EmbeddingBag.from_pretrained(values, freeze=False), bagjit.nn.LayerNorm(96)
    ).to(BF16)
    optimizer = bagjit.optim.LAMB(model.parameters(), lr=0.1)
    output = model(torch.arange(60_000).view(2000, 30) ** 2 % 1999)
    output.backward(values)
    optimizer.step()
    return [output, *model.parameters()]


def digest():
    return hashlib.sha256(repr([t.tolist() for t in large_results()]).encode()).hexdigest()


def test_same_bits_on_any_number_of_threads():
    results = []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        results.append(large_results())
    assert_same(results[1:], results[:-1])


def test_same_bits_on_avx2():
    """And on the portable kernels, in test_optim_state.py."""
    if not torch.cpu._is_avx2_supported():
        pytest.skip("this host lacks AVX2")
    assert run_python(__file__, BAGJIT_ISA="avx2").strip() == digest()


FIRST_IMPORT = """
import os, sys
import {}
import {}
assert not {{"torch._dynamo", "bagjit.distributed"}} & set(sys.modules)

def threads_after_a_large_call(count):
    torch.set_num_threads(count)
    assert bagjit.functional.embedding_bag(indices, table).numpy().min() == 1
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
indices, table = torch.zeros(10_000, 50, dtype=int), torch.ones(1, 64)
idle = len(os.listdir("/proc/self/task"))
serial, parallel = threads_after_a_large_call(1), threads_after_a_large_call(3)
print(serial - idle, parallel - serial >= 2, torch.backends.cpu.get_cpu_capability())
"""


@pytest.mark.parametrize("order", [("bagjit", "torch"), ("torch", "bagjit")])
def test_either_import_order_is_light_and_obeys_set_num_threads(order):
    output = run_python("-c", FIRST_IMPORT.format(*order))
    assert output.split() == ["0", "True", torch.backends.cpu.get_cpu_capability()]


def test_python_threads_share_a_module():
    module = bagjit.nn.EmbeddingBag(500, 33)
    batches = [torch.randint(500, (300, 20)) for _ in range(16)]

    def gradient(indices):
        return torch.autograd.grad(module(indices).sum(), module.weight)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(gradient, batches)), list(map(gradient, batches)))


def pooled_sum(width):
    table = torch.ones(10, width)
    output = bagjit.functional.embedding_bag(torch.zeros(5000, 20, dtype=int), table, mode="sum")
    return int(output[-1].sum()), os.getpid()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_data_loader_workers_make_new_kernels():
    torch.set_num_threads(2)
    pooled_sum(64)
    widths = [64, 71, 72, 73]
    loader = DataLoader(
        widths,
        None,
        num_workers=2,
        collate_fn=pooled_sum,
        timeout=60,
        multiprocessing_context="fork",
    )
    sums, workers = zip(*loader, strict=True)
    assert len(set(workers) - {os.getpid()}) == 2
    assert list(sums) == [pooled_sum(width)[0] for width in widths] == [20 * w for w in widths]


if __name__ == "__main__":
    print(digest())
