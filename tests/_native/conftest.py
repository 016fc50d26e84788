import pytest
import torch

from tests._native.instruction_sets import on_each
from weightsync._native import kernels

instruction_set = on_each(kernels)


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """On tensors this small, waking torch's thread pool costs more than the work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
