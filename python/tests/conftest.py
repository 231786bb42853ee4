import gc
import sys

import pytest
import torch

from bagjit._ids import _optimizers, _strays

CAN_SHARD = torch.__version__ >= "2.14"
collect_ignore = [] if CAN_SHARD else ["distributed"]

for name in "script", "trace", "save":
    if not hasattr(torch.jit, name):
        setattr(torch.jit, name, lambda *_, **__: pytest.skip("this PyTorch has no TorchScript"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Beside an older PyTorch, a test ends as skipped where it first needs bagjit.distributed."""
    try:
        return (yield)
    except ImportError as error:
        if not CAN_SHARD and "bagjit.distributed needs PyTorch" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True, scope="module")
def _without_earlier_files_objects():
    """Hiding them speeds up each collection, and a dynamic table's search for optimizers."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # it remembers which functions it has given up on
    gc.collect()
    gc.freeze()
    for registry in _strays._tables, _strays.newcomers, _optimizers._listeners:
        registry.clear()


@pytest.fixture(autouse=True)
def _without_earlier_tests_tables():
    """A dynamic table looks at the others and at every optimizer, until it is collected."""
    if _strays._tables or _optimizers._listeners:
        gc.collect()
    _strays._awaiting_death.clear()
