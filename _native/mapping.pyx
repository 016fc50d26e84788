"""Mappings of shared memory whose pages can trade places."""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from posix.unistd cimport ftruncate, pwrite

import os


cdef extern from "<sys/mman.h>" nogil:
    """
    #ifndef MREMAP_DONTUNMAP
    #define MREMAP_DONTUNMAP 4
    #endif
    #ifndef MADV_COLLAPSE
    #define MADV_COLLAPSE 25
    #endif
    """
    enum:
        PROT_NONE, PROT_READ, PROT_WRITE, MAP_SHARED, MAP_PRIVATE, MAP_ANONYMOUS, MAP_NORESERVE, MAP_FIXED
        MAP_POPULATE, MREMAP_MAYMOVE, MREMAP_FIXED, MREMAP_DONTUNMAP, MADV_REMOVE, MADV_COLLAPSE
    void *MAP_FAILED
    void *mmap(void *address, size_t nbytes, int protection, int flags, int fd, long offset)
    void *mremap(void *address, size_t nbytes, size_t new_nbytes, int flags, ...)
    int madvise(void *address, size_t nbytes, int advice)
    int munmap(void *address, size_t nbytes)


# Builds of Python for old C libraries, such as conda's, lack these in `os` and `fcntl`.
cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <linux/memfd.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static int new_memfd(const char *name) { return syscall(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING); }
    static int add_shrink_seal(int fd) { return fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK); }
    """
    int new_memfd(const char *name)
    int add_shrink_seal(int fd)


# The kernel moves whole page tables, not single pages, between ranges that are aligned to this.
cdef size_t TABLE_BYTES = 2 << 20


cdef int fail() except -1:
    raise OSError(errno, os.strerror(errno))


cdef bint move(char *source, char *target, size_t nbytes) noexcept nogil:
    # DONTUNMAP leaves no hole at `source` for another thread's mmap to land in.
    return mremap(source, nbytes, nbytes, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, target) != MAP_FAILED


def memfd(str name):
    cdef int fd = new_memfd(name.encode())
    return fd if fd >= 0 else fail()


def forbid_shrinking(int fd):
    if add_shrink_seal(fd):
        fail()


def prefer_huge_pages(int fd, size_t nbytes):
    cdef size_t start, whole_bytes = nbytes - nbytes % TABLE_BYTES
    cdef char *room
    cdef char *aligned
    with nogil:
        room = <char *>mmap(NULL, nbytes + TABLE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if room != MAP_FAILED:
            aligned = room + (-<uintptr_t>room) % TABLE_BYTES
            if whole_bytes and not ftruncate(fd, nbytes) and mmap(
                aligned, whole_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0
            ) != MAP_FAILED:
                for start in range(whole_bytes // TABLE_BYTES):  # The kernel collapses only where there is a page.
                    pwrite(fd, b"", 1, start * TABLE_BYTES)
                madvise(aligned, whole_bytes, MADV_COLLAPSE)
            munmap(room, nbytes + TABLE_BYTES)


cdef class Mapping:
    cdef char *reserved
    cdef size_t reserved_bytes
    cdef char *start
    cdef size_t span_bytes
    cdef readonly size_t nbytes
    cdef readonly size_t exchanges

    def __cinit__(self, int fd, size_t nbytes):
        cdef void *result
        self.nbytes = nbytes
        self.span_bytes = (nbytes // TABLE_BYTES + 1) * TABLE_BYTES
        # Room to align the mapping, and as much again behind it, where `exchange` parks its pages.
        self.reserved_bytes = 2 * self.span_bytes + TABLE_BYTES
        result = mmap(NULL, self.reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if result == MAP_FAILED:
            fail()
        self.reserved = <char *>result
        self.start = self.reserved + (-<uintptr_t>result) % TABLE_BYTES
        with nogil:
            result = mmap(
                self.start, self.span_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0
            )
        if result == MAP_FAILED:
            fail()

    def __dealloc__(self):
        if self.reserved:
            with nogil:
                munmap(self.reserved, self.reserved_bytes)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.nbytes, 0, flags)

    @property
    def pointer(self):
        return <uintptr_t>self.start

    def discard(self):
        cdef int code
        with nogil:
            code = madvise(self.start, self.span_bytes, MADV_REMOVE)
        if code:
            fail()

    def exchange(self, Mapping other not None):
        cdef char *parked = self.start + self.span_bytes
        cdef size_t nbytes = self.span_bytes
        if other.nbytes != self.nbytes:
            raise ValueError(f"cannot exchange mappings of {self.nbytes} and {other.nbytes} bytes")
        if not (
            move(self.start, parked, nbytes)
            and move(other.start, self.start, nbytes)
            and move(parked, other.start, nbytes)
        ):
            fail()
        self.exchanges += 1
        # The parking place still maps the file, and would keep it alive.
        mmap(parked, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0)
