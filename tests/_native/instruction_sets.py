import pytest


def on_each(module):
    """A fixture that runs a test once with each instruction set of a native module."""

    @pytest.fixture(params=["avx512", "avx2", "portable"])
    def instruction_set(request):
        if request.param not in module.instruction_sets():
            pytest.skip(f"this CPU lacks {request.param}")
        module.use_instruction_set(request.param)
        yield
        module.use_instruction_set(module.instruction_sets()[0])

    return instruction_set
