"""The kernels of deltas on the emulated GPU."""

import functools
import importlib.util
from unittest import mock

import numpy as np

from tests.gpu import emulation


@functools.cache
def interpreted():
    """Like `emulation.interpreted`."""
    from triton import JITFunction, knobs

    spec = importlib.util.find_spec("weightsync.deltas.device.kernel")
    module = importlib.util.module_from_spec(spec)
    importlib.import_module("weightsync.engine.device.kernel")  # Not within the scope, which would bind it for good.
    with knobs.runtime.scope():
        knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    for key, value in vars(module).items():
        if isinstance(value, JITFunction):
            setattr(module, key, getattr(emulation.interpreted("kernel"), key))
    return module


class DeltaStream:
    """Stands in for `weightsync.deltas.device.stream.DeltaStream`."""

    def __init__(self, device):
        self.stream, self._calls = emulation.Stream(), device.calls

    def launch(self, name, programs, keys, arguments, settings):
        import triton.language as tl

        reductions = {  # Triton's own were defined for the compiler.
            "sum": lambda block, axis: tl.reduce(block, axis, tl.standard._sum_combine),
            "max": lambda block, axis: tl.reduce(block, axis, tl.standard._elementwise_max),
            "cumsum": lambda block, axis: tl.associative_scan(block, axis, tl.standard._sum_combine),
        }

        def run():
            with np.errstate(all="ignore"), mock.patch.multiple(tl, **reductions):
                getattr(interpreted(), name)[(programs,)](keys, *arguments, **settings)

        if programs:
            self._calls[name] += 1
            self.stream.put(run)


def installed():
    """A context in which emulated GPUs run deltas."""
    return mock.patch("weightsync.deltas.device.stream.of", functools.cache(DeltaStream))
