import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield
    torch.set_num_threads(threads)
