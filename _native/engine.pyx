"""The transfer engine's C side: lifetimes, the GIL and error codes. `weightsync.engine` holds the policy.

Callers must not use an object while another thread closes it, and must close inboxes, links and pins before their port.
The progress thread points into inboxes and links, so each owns a reference to itself while it is open: an interrupt can
leak one, but not free it.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.unistd cimport close, getpid

include "engine_c.pxi"

import os
from errno import ECANCELED

MESSAGE_TICKET = WS_MESSAGE_TICKET
MAX_MESSAGE_BYTES = WS_MAX_MESSAGE_BYTES
MAX_ADDRESS_BYTES = WS_MAX_ADDRESS_BYTES
CANCELLED = WS_CANCELLED
WHOLE = WS_WHOLE
IDLE, BUSY = WS_IDLE, WS_BUSY

cdef enum:
    MAX_LENT_PORTS = 4


cdef int check(int error) except -1:
    if error:
        raise OSError(error, os.strerror(error))
    return 0


cdef class Hub:
    cdef ws_hub *hub
    cdef int pid
    cdef ws_port *ports[MAX_LENT_PORTS]
    cdef int num_ports
    cdef list lenders
    cdef readonly dict pending
    cdef public str refusal
    cdef type future_type
    cdef object error_type
    cdef uint64_t last_ticket

    def __cinit__(self, type future_type not None, error_type):
        self.hub = ws_hub_new()
        self.future_type, self.error_type, self.refusal = future_type, error_type, ""
        self.last_ticket = WS_MESSAGE_TICKET
        self.pid = getpid()
        self.lenders, self.pending = [], {}

    def __dealloc__(self):
        if self.pid == getpid():  # In a forked child, a thread that no longer exists may hold the lock.
            ws_hub_free(self.hub)

    cpdef tuple issue(self, str what, lent=None):
        future = self.future_type.__new__(self.future_type)
        future.hub, future.what, future.lent = self, what, lent
        if self.refusal:  # The GIL is held from here on, so either this or the dispatcher's last sweep sees the ticket.
            raise self.error_type(self.refusal)
        self.last_ticket += 1
        ticket = <object>self.last_ticket
        self.pending[ticket] = future
        return ticket, future

    def take(self):
        cdef ws_event *event
        cdef ws_event *following
        events = []
        while not events:
            with nogil:
                event = ws_hub_take(self.hub)
            if not event:
                break
            while event:
                # Only the leading ones, so that futures finish in order.
                if events or event.error or event.ticket == WS_MESSAGE_TICKET or not self.is_unseen(event.ticket):
                    events.append((event.ticket, event.error, event.message[:event.nbytes]))
                else:
                    self.finish_unseen(event.ticket)
                following = event.next
                free(event)
                event = following
        return events

    cdef bint is_unseen(self, uint64_t ticket) except -1:
        cdef dict fields = self.pending[ticket].__dict__
        return "_condition" not in fields and "parts" not in fields

    cdef finish_unseen(self, uint64_t ticket):
        """Nothing may let go of the GIL between `is_unseen` and this."""
        cdef dict fields = self.pending[ticket].__dict__
        fields["_state"] = "FINISHED"
        del self.pending[ticket], fields["lent"]

    cdef harvest(self):
        """Finishes the futures that nobody has looked at, which then cost no thread a wake-up."""
        cdef uint64_t ticket
        while (ticket := ws_hub_peek(self.hub)) != WS_MESSAGE_TICKET:
            if not self.is_unseen(ticket) or not ws_hub_pop(self.hub, ticket):
                break
            self.finish_unseen(ticket)
        ws_hub_tell(self.hub)

    def finish(self, uint64_t ticket, int error):
        ws_hub_finish(self.hub, ticket, error)

    def stop(self):
        ws_hub_stop(self.hub)

    def expect(self, uint32_t imm, uint64_t count, uint64_t ticket):
        ws_counter_expect(self.hub, imm, count, ticket)

    def withdraw(self, uint32_t imm, uint64_t ticket):
        return ws_counter_withdraw(self.hub, imm, ticket)

    def forget(self, uint32_t imm):
        ws_counter_forget(self.hub, imm)

    def clear(self):
        ws_counter_clear(self.hub)

    def add(self, uint32_t imm):
        ws_counter_arrive(self.hub, ws_signal(group=0, share=WS_WHOLE, imm=imm, reserved=0), 0)

    def read(self, uint32_t imm):
        return ws_counter_read(self.hub, imm)

    def lend(self, Port port not None):
        if self.num_ports < MAX_LENT_PORTS:
            self.lenders.append(port)
            self.ports[self.num_ports] = port.port
            self.num_ports += 1

    def work_until(self, uint32_t imm, uint64_t count):
        cdef int result
        with nogil:
            result = ws_port_await(self.ports, self.num_ports, self.hub, imm, count)
        self.harvest()
        return result

    def recall(self):
        for index in range(self.num_ports):
            ws_port_recall(self.ports[index])


cdef class Port:
    cdef ws_port *port
    cdef Hub hub
    cdef bint is_open

    def __cinit__(self, Hub hub not None, str transport, str host, str device, int64_t ring_bytes):
        cdef const ws_transport *chosen = (
            &ws_shm if transport == "shm"
            else &ws_verbs if transport == "verbs"
            else &ws_efa if transport == "efa"
            else &ws_tcp
        )
        cdef bytes encoded_host = host.encode(), encoded_device = device.encode()
        cdef ws_site site = ws_site(hub.hub, encoded_host, encoded_device)
        cdef char error[WS_ERROR_BYTES]
        self.hub = hub
        with nogil:
            self.port = ws_port_open(chosen, &site, ring_bytes, error)
        if not self.port:
            raise OSError(os.fsdecode(<bytes>error))
        self.is_open = True
        Py_INCREF(self)

    def __dealloc__(self):
        ws_port_free(self.port)

    cdef bint is_ours(self):
        """In a forked child it is the parent's, and no thread would answer a command."""
        return self.hub.pid == getpid()

    def close(self):
        if self.is_open:
            self.is_open = False
            with nogil:
                ws_port_close(self.port)
            Py_DECREF(self)


cdef ws_memory as_memory(memory) except *:
    return ws_memory(memory.pointer, memory.nbytes, memory.on_device, memory.dmabuf, memory.dmabuf_offset)


cdef class Inbox:
    cdef ws_inbox inbox
    cdef bint is_open
    cdef Port port
    cdef const int64_t[:, ::1] segments

    def __cinit__(self, Port port not None, uint64_t key, const int64_t[:, ::1] segments, whole, int fd, size_t device):
        cdef int error
        self.port, self.segments = port, segments
        self.inbox.key, self.inbox.fd, self.inbox.device = key, fd, <ws_device *>device
        self.inbox.num_segments = len(segments)
        if len(segments):
            self.inbox.segments = <const ws_segment *>&segments[0, 0]
        if whole is not None:
            self.inbox.direct, self.inbox.memory = True, as_memory(whole)
        with nogil:
            error = ws_port_listen(port.port, &self.inbox)
        check(error)
        self.is_open = True
        Py_INCREF(self)

    @property
    def address(self):
        return self.inbox.address.bytes[:self.inbox.address.nbytes]

    @property
    def direct(self):
        return self.inbox.direct

    def close(self):
        if self.is_open and self.port.is_ours():
            self.is_open = False
            with nogil:
                ws_port_unlisten(self.port.port, &self.inbox)
            Py_DECREF(self)


cdef class Pin:
    cdef ws_pin *pin
    cdef Port port

    def __cinit__(self, Port port not None, memory):
        cdef ws_memory stretch = as_memory(memory)
        cdef int error
        self.port = port
        with nogil:
            error = ws_port_pin(port.port, &stretch, &self.pin)
        check(error)

    def close(self):
        cdef ws_pin *pin = self.pin
        self.pin = NULL
        if pin and self.port.is_ours():
            with nogil:
                ws_port_unpin(self.port.port, pin)


cdef refuse(int64_t nbytes, object offset, int64_t limit, str what="a write", str place="the region"):
    raise ValueError(f"{what} of {nbytes} bytes at offset {offset} leaves {place}, which has {limit}")


@cython.boundscheck(False)
@cython.wraparound(False)
cdef int place_pages(int64_t *places, pages, int64_t page_bytes, int64_t base, int64_t limit, str place) except -1:
    """Fills every second word."""
    cdef const int64_t[::1] indices = pages.indices
    cdef int64_t stride = PyNumber_Index(pages.stride), offset = PyNumber_Index(pages.offset), at
    cdef Py_ssize_t page
    for page in range(len(indices)):
        if overflows(indices[page], stride, offset, &at) or at < 0 or at > limit - page_bytes:
            refuse(page_bytes, <object>indices[page] * pages.stride + pages.offset, limit, "a page", place)
        places[2 * page] = base + at
    return 0


cdef class Payload:
    cdef ws_payload payload
    cdef ws_copy lone_copy
    cdef int64_t zero
    cdef void *table
    cdef object records
    cdef Py_buffer source

    def __dealloc__(self):
        PyMem_Free(self.table)
        PyBuffer_Release(&self.source)

    @property
    def nbytes(self):
        return self.payload.nbytes

    cdef int64_t *make_table(self, int64_t words) except NULL:
        self.table = PyMem_Malloc(words * sizeof(int64_t))
        if not self.table:
            raise MemoryError()
        return <int64_t *>self.table

    @staticmethod
    def of_buffer(source, offset, int64_t region_bytes):
        return buffer_payload(source, offset, region_bytes)

    @staticmethod
    def of_pages(source, page_size, source_pages, target_pages, int64_t region_bytes):
        cdef Payload self = Payload.__new__(Payload)
        cdef int64_t page_bytes = PyNumber_Index(page_size), count = len(source_pages.indices)
        if page_bytes <= 0:
            raise ValueError(f"a page must have at least one byte, not {page_bytes}")
        if count != len(target_pages.indices):
            raise ValueError(f"{count} pages cannot be written to {len(target_pages.indices)} places")
        PyObject_GetBuffer(source, &self.source, PyBUF_SIMPLE)
        cdef int64_t *places = self.make_table(2 * count)
        place_pages(places, source_pages, page_bytes, <int64_t>self.source.buf, self.source.len, "the source")
        place_pages(places + 1, target_pages, page_bytes, 0, region_bytes, "the region")
        self.payload.nbytes, self.payload.page_bytes = count * page_bytes, page_bytes
        self.payload.pages = <const ws_page *>places
        return self

    @staticmethod
    def of_copies(bytes records not None, int64_t region_bytes, bint on_device=False):
        cdef Payload self = Payload.__new__(Payload)
        cdef const ws_copy *copies = <const ws_copy *><const char *>records
        cdef int64_t index, src_span, dst_span, count = len(records) // sizeof(ws_copy)
        cdef int64_t *starts = self.make_table(count)
        for index in range(count):
            if not ws_copy_check(&copies[index], &src_span, &dst_span) or not ws_copy_elements(&copies[index]):
                raise ValueError(f"copy {index} has a shape, a stride or a cast that the kernels cannot run")
            if copies[index].dst < 0 or copies[index].dst > region_bytes - dst_span:
                refuse(dst_span, copies[index].dst, region_bytes)
            starts[index] = self.payload.nbytes
            self.payload.nbytes += ws_copy_elements(&copies[index]) * ws_itemsize(copies[index].dst_dtype)
        self.records = records
        self.payload.copies, self.payload.starts, self.payload.num_copies = copies, starts, count
        self.payload.on_device = on_device
        return self


cdef Payload buffer_payload(source, offset, int64_t region_bytes):
    cdef Payload made = Payload.__new__(Payload)
    offset = PyNumber_Index(offset)  # Cython would round a float down.
    PyObject_GetBuffer(source, &made.source, PyBUF_SIMPLE)
    if not 0 <= offset <= region_bytes - made.source.len:
        refuse(made.source.len, offset, region_bytes)
    made.lone_copy = ws_copy_of_bytes(<int64_t>made.source.buf, offset, made.source.len)
    made.payload.nbytes, made.payload.num_copies = made.source.len, 1
    made.payload.copies, made.payload.starts = &made.lone_copy, &made.zero
    return made


cdef class Link:
    cdef ws_link link
    cdef bint is_open
    cdef Port port

    def __cinit__(self, Port port not None, bytes address, uint64_t key, int64_t nbytes, bint direct, uint64_t ticket):
        if len(address) > WS_MAX_ADDRESS_BYTES:
            raise ValueError(f"an address has at most {WS_MAX_ADDRESS_BYTES} bytes, not {len(address)}")
        self.port = port
        self.link.key, self.link.nbytes, self.link.direct, self.link.ticket = key, nbytes, direct, ticket
        self.link.address.nbytes, self.link.device_fd = len(address), -1
        memcpy(self.link.address.bytes, <const char *>address, len(address))
        ws_port_connect(port.port, &self.link)
        self.is_open = True
        Py_INCREF(self)

    @property
    def steps(self):
        return ws_link_steps(&self.link)

    @property
    def device_fd(self):
        return self.link.device_fd

    cdef submit(self, uint64_t ticket, ws_op *op):
        cdef bint has_worked
        if not self.is_open:  # A signal's handler can close it, and its port, in the middle of a call.
            self.port.hub.finish(ticket, ECANCELED)
            free(op)
            return
        with nogil:
            has_worked = ws_port_submit(self.port.port, &self.link, op)
        if has_worked:
            self.port.hub.harvest()

    def send(self, uint64_t ticket, bytes message not None):
        self.submit(ticket, ws_op_message(ticket, message, len(message)))

    def write(self, uint64_t ticket, Payload payload not None, imm, int stripe=0, int stripes=1):
        cdef ws_signal signal = ws_signal(0, WS_WHOLE, 0, 0)
        if isinstance(imm, tuple):
            signal.imm, signal.group, signal.share = imm
        elif imm is not None:
            signal.imm = imm
        cdef ws_op *op = ws_op_write(ticket, &payload.payload, stripe, stripes, NULL if imm is None else &signal)
        self.submit(ticket, op)

    def write_buffer(self, str what, source, offset, imm):
        cdef Payload payload = buffer_payload(source, offset, self.link.nbytes)
        cdef ws_signal signal = ws_signal(0, WS_WHOLE, 0 if imm is None else imm, 0)
        ticket, future = self.port.hub.issue(what, payload)
        self.submit(ticket, ws_op_write(ticket, &payload.payload, 0, 1, NULL if imm is None else &signal))
        return future

    def cancel(self, uint64_t ticket, imm):
        cdef uint32_t value = imm or 0
        if self.is_open:
            ws_port_cancel(self.port.port, &self.link, NULL if imm is None else &value, ticket)
        else:
            self.port.hub.finish(ticket, ECANCELED)

    def close(self):
        if self.is_open and self.port.is_ours():
            self.is_open = False
            with nogil:
                ws_port_disconnect(self.port.port, &self.link)
            if self.link.device_fd >= 0:
                close(self.link.device_fd)
                self.link.device_fd = -1
            Py_DECREF(self)


cdef class Word:
    cdef Py_buffer memory
    cdef int calls

    def __cinit__(self, memory):
        PyObject_GetBuffer(memory, &self.memory, PyBUF_SIMPLE)
        if self.memory.len != sizeof(int64_t) or <size_t>self.memory.buf % sizeof(int64_t):
            raise ValueError(f"a watched word must be one aligned 64-bit integer, not {self.memory.len} bytes")

    def __dealloc__(self):
        PyBuffer_Release(&self.memory)

    def read(self):
        return ws_word_read(<const int64_t *>self.memory.buf)

    def await_change(self, int64_t old):
        cdef int64_t new
        with nogil:
            new = ws_word_await(<const int64_t *>self.memory.buf, old, &self.calls)
        return new

    def stop(self):
        ws_word_call(&self.calls, WS_WORD_STOP)

    def wake(self):
        ws_word_call(&self.calls, WS_WORD_WAKE)
