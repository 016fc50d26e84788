from tests._native.instruction_sets import on_each
from tests.torch_threads import one_torch_thread as one_torch_thread
from weightsync._native import kernels

instruction_set = on_each(kernels)
