import pytest
import torch

from weightsync._native import kernels


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request):
    if request.param not in kernels.instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    kernels.use_instruction_set(request.param)
    yield
    kernels.use_instruction_set(kernels.instruction_sets()[0])


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """On tensors this small, waking torch's thread pool costs more than the work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
