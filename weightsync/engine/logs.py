"""Warnings that would otherwise repeat for every link or region."""

import functools
import logging


@functools.cache
def warn_once(logger: logging.Logger, message: str) -> None:
    logger.warning(message)
