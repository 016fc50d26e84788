"""The transfer engine's C side: lifetimes, the GIL and error codes. `weightsync.engine` holds the policy.

Callers must not use an object while another thread closes it, and must close inboxes and links before their port.
The progress thread points into those two, so each owns a reference to itself while it is open: an interrupt can leak
one, but not free it.
"""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.unistd cimport getpid

import os


cdef extern from "port.h" nogil:
    enum:
        WS_MESSAGE_TICKET, WS_MAX_MESSAGE_BYTES, WS_MAX_ADDRESS_BYTES, WS_ERROR_BYTES

    ctypedef struct ws_hub
    ctypedef struct ws_port
    ctypedef struct ws_op
    ctypedef struct ws_segment:
        pass
    ctypedef struct ws_transport:
        pass
    ctypedef struct ws_copy:
        int64_t dst
    ctypedef struct ws_event:
        ws_event *next
        uint64_t ticket
        int error
        size_t nbytes
        char *message
    ctypedef struct ws_address:
        size_t nbytes
        char *bytes
    ctypedef struct ws_inbox:
        uint64_t key
        const ws_segment *segments
        int64_t num_segments
        bint direct
        int fd
        ws_address address
    ctypedef struct ws_link:
        ws_address address
        uint64_t key, ticket
        int64_t nbytes
        bint direct

    const ws_transport ws_shm, ws_tcp

    bint ws_copy_check(const ws_copy *, int64_t *src_span, int64_t *dst_span)
    int64_t ws_copy_elements(const ws_copy *)

    int64_t ws_link_steps(ws_link *)

    ws_hub *ws_hub_new()
    void ws_hub_free(ws_hub *)
    ws_event *ws_hub_take(ws_hub *)
    void ws_hub_stop(ws_hub *)
    void ws_counter_expect(ws_hub *, uint32_t imm, uint64_t count, uint64_t ticket)
    bint ws_counter_withdraw(ws_hub *, uint32_t imm, uint64_t ticket)
    void ws_counter_forget(ws_hub *, uint32_t imm)
    uint64_t ws_counter_read(ws_hub *, uint32_t imm)

    ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes)
    ws_op *ws_op_copies(uint64_t ticket, const ws_copy *, int64_t num_copies, bint signals, uint32_t imm)

    ws_port *ws_port_open(const ws_transport *, ws_hub *, const char *host, int64_t ring_bytes, char *error)
    void ws_port_close(ws_port *)
    int ws_port_listen(ws_port *, ws_inbox *)
    void ws_port_unlisten(ws_port *, ws_inbox *)
    void ws_port_connect(ws_port *, ws_link *)
    void ws_port_disconnect(ws_port *, ws_link *)
    void ws_port_submit(ws_port *, ws_link *, ws_op *)


MESSAGE_TICKET = WS_MESSAGE_TICKET
MAX_MESSAGE_BYTES = WS_MAX_MESSAGE_BYTES
MAX_ADDRESS_BYTES = WS_MAX_ADDRESS_BYTES


cdef class Hub:
    cdef ws_hub *hub
    cdef int pid

    def __cinit__(self):
        self.hub = ws_hub_new()
        self.pid = getpid()

    def __dealloc__(self):
        if self.pid == getpid():  # In a forked child, a thread that no longer exists may hold the lock.
            ws_hub_free(self.hub)

    def take(self):
        cdef ws_event *event
        cdef ws_event *following
        with nogil:
            event = ws_hub_take(self.hub)
        events = []
        while event:
            events.append((event.ticket, event.error, event.message[:event.nbytes]))
            following = event.next
            free(event)
            event = following
        return events

    def stop(self):
        ws_hub_stop(self.hub)

    def expect(self, uint32_t imm, uint64_t count, uint64_t ticket):
        ws_counter_expect(self.hub, imm, count, ticket)

    def withdraw(self, uint32_t imm, uint64_t ticket):
        return ws_counter_withdraw(self.hub, imm, ticket)

    def forget(self, uint32_t imm):
        ws_counter_forget(self.hub, imm)

    def read(self, uint32_t imm):
        return ws_counter_read(self.hub, imm)


cdef class Port:
    cdef ws_port *port
    cdef Hub hub

    def __cinit__(self, Hub hub not None, str transport, str host, int64_t ring_bytes):
        cdef const ws_transport *chosen = &ws_shm if transport == "shm" else &ws_tcp
        cdef bytes encoded = host.encode()
        cdef const char *address = encoded
        cdef char error[WS_ERROR_BYTES]
        self.hub = hub
        with nogil:
            self.port = ws_port_open(chosen, hub.hub, address, ring_bytes, error)
        if not self.port:
            raise OSError(os.fsdecode(<bytes>error))

    def close(self):
        with nogil:
            ws_port_close(self.port)


cdef class Inbox:
    cdef ws_inbox inbox
    cdef bint is_open
    cdef Port port
    cdef const int64_t[:, ::1] segments

    def __cinit__(self, Port port not None, uint64_t key, const int64_t[:, ::1] segments, bint direct, int fd):
        cdef int error
        self.port, self.segments = port, segments
        self.inbox.key, self.inbox.direct, self.inbox.fd = key, direct, fd
        self.inbox.num_segments = len(segments)
        if len(segments):
            self.inbox.segments = <const ws_segment *>&segments[0, 0]
        with nogil:
            error = ws_port_listen(port.port, &self.inbox)
        if error:
            raise OSError(error, os.strerror(error))
        self.is_open = True
        Py_INCREF(self)

    @property
    def address(self):
        return self.inbox.address.bytes[:self.inbox.address.nbytes]

    def close(self):
        if self.is_open:
            self.is_open = False
            with nogil:
                ws_port_unlisten(self.port.port, &self.inbox)
            Py_DECREF(self)


cdef class CheckedCopies:
    cdef bytes records
    cdef const ws_copy *copies
    cdef int64_t count

    def __cinit__(self, bytes records not None, int64_t region_bytes):
        cdef int64_t index, src_span, dst_span
        cdef const ws_copy *copy
        self.records = records
        self.copies = <const ws_copy *><const char *>records
        self.count = len(records) // sizeof(ws_copy)
        for index in range(self.count):
            copy = &self.copies[index]
            if not ws_copy_check(copy, &src_span, &dst_span) or not ws_copy_elements(copy):
                raise ValueError(f"copy {index} has a shape, a stride or a cast that the kernels cannot run")
            if copy.dst < 0 or copy.dst > region_bytes - dst_span:
                raise ValueError(
                    f"a write of {dst_span} bytes at offset {copy.dst} leaves the region, which has {region_bytes}"
                )


cdef class Link:
    cdef ws_link link
    cdef bint is_open
    cdef Port port

    def __cinit__(self, Port port not None, bytes address, uint64_t key, int64_t nbytes, bint direct, uint64_t ticket):
        if len(address) > WS_MAX_ADDRESS_BYTES:
            raise ValueError(f"an address has at most {WS_MAX_ADDRESS_BYTES} bytes, not {len(address)}")
        self.port = port
        self.link.key, self.link.nbytes, self.link.direct, self.link.ticket = key, nbytes, direct, ticket
        self.link.address.nbytes = len(address)
        memcpy(self.link.address.bytes, <const char *>address, len(address))
        ws_port_connect(port.port, &self.link)
        self.is_open = True
        Py_INCREF(self)

    @property
    def steps(self):
        return ws_link_steps(&self.link)

    def send(self, uint64_t ticket, bytes message not None):
        ws_port_submit(self.port.port, &self.link, ws_op_message(ticket, message, len(message)))

    def write(self, uint64_t ticket, CheckedCopies checked not None, imm):
        cdef uint32_t value = imm or 0
        ws_port_submit(
            self.port.port, &self.link, ws_op_copies(ticket, checked.copies, checked.count, imm is not None, value)
        )

    def close(self):
        if self.is_open:
            self.is_open = False
            with nogil:
                ws_port_disconnect(self.port.port, &self.link)
            Py_DECREF(self)
