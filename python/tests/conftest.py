import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def small_heap():
    """Hides all earlier objects from a dynamic table's search for optimizers, to speed it up."""
    gc.freeze()
    yield
    gc.unfreeze()
