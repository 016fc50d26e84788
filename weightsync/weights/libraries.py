"""Recognise other libraries' objects without importing those libraries, which is slow or impossible."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. It cannot be one if nobody has imported `module`."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
