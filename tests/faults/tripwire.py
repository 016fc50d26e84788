"""Holds a real transfer at an exact byte, so that "mid-write" does not depend on luck.

One page of the source is taken away with userfaultfd. The thread that reads it sleeps in the kernel until it is back.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import select
import struct

_SYSCALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # Needs no privilege.
_API, _REGISTER, _COPY = 0xC018AA3F, 0xC020AA00, 0xC028AA03
_API_VERSION, _MODE_MISSING = 0xAA, 1

_libc = ctypes.CDLL(None, use_errno=True)


class Tripwire:
    """On the page at `address`, which must be private memory."""

    def __init__(self, address):
        self._page = address - address % mmap.PAGESIZE
        self._saved = ctypes.create_string_buffer(ctypes.string_at(self._page, mmap.PAGESIZE))
        self._fd = _open()
        fcntl.ioctl(self._fd, _REGISTER, struct.pack("4Q", self._page, mmap.PAGESIZE, _MODE_MISSING, 0))
        _libc.madvise(ctypes.c_void_p(self._page), ctypes.c_size_t(mmap.PAGESIZE), mmap.MADV_DONTNEED)

    def wait(self, timeout_s):
        """Whether a thread has run into it."""
        return bool(select.select([self._fd], [], [], timeout_s)[0])

    def release(self):
        fcntl.ioctl(self._fd, _COPY, struct.pack("5Q", self._page, ctypes.addressof(self._saved), mmap.PAGESIZE, 0, 0))
        os.close(self._fd)


def why_missing():
    try:
        os.close(_open())
    except OSError as error:
        return f"holding a write halfway takes userfaultfd: {error.strerror}"
    return None


def _open():
    fd = _libc.syscall(_SYSCALL.get(platform.machine(), -1), os.O_CLOEXEC | os.O_NONBLOCK | _USER_MODE_ONLY)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    fcntl.ioctl(fd, _API, struct.pack("3Q", _API_VERSION, 0, 0))
    return fd
