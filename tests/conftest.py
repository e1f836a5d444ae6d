import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """The tests' tensors are tiny, and threads only contend."""
    torch.set_num_threads(1)
