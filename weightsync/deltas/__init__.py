"""Lossless deltas: a sender scans pieces against a baseline into patches, and a receiver applies those.

A piece is copies whose sources are pointers on one place, and whose destinations are offsets in a region. A patch is
self-contained bytes, which `_native/src/deltas/deltas.h` describes. A piece's patches cover each of its elements once.

Calls return when their work is done and visible. On a GPU they follow no stream: the caller first waits for whatever
writes the memory that they read.
"""

from weightsync._native.deltas import MAX_PATCH_BYTES
from weightsync.deltas.patcher import Patcher
from weightsync.deltas.scanner import Baseline, Scanner, Voucher

__all__ = ["MAX_PATCH_BYTES", "Baseline", "Patcher", "Scanner", "Voucher"]
