# The C declarations that engine.pyx uses. Their contracts are in the headers.

cdef extern from "engine/port.h" nogil:
    enum:
        WS_MESSAGE_TICKET, WS_MAX_MESSAGE_BYTES, WS_MAX_ADDRESS_BYTES, WS_ERROR_BYTES, WS_CANCELLED, WS_IDLE, WS_BUSY
    const uint64_t WS_WHOLE

    ctypedef struct ws_hub
    ctypedef struct ws_port
    ctypedef struct ws_op
    ctypedef struct ws_pin
    ctypedef struct ws_device
    ctypedef struct ws_page
    ctypedef struct ws_segment
    ctypedef struct ws_transport:
        pass
    ctypedef struct ws_copy:
        int64_t dst
        int dst_dtype
    ctypedef struct ws_event:
        ws_event *next
        uint64_t ticket
        int error
        size_t nbytes
        char *message
    ctypedef struct ws_signal:
        uint64_t group, share
        uint32_t imm, reserved
    ctypedef struct ws_site:
        ws_hub *hub
        const char *host
        const char *device
    ctypedef struct ws_address:
        size_t nbytes
        char *bytes
    ctypedef struct ws_memory:
        int64_t pointer, nbytes
        bint on_device
        int dmabuf
        int64_t dmabuf_offset
    ctypedef struct ws_inbox:
        uint64_t key
        const ws_segment *segments
        int64_t num_segments
        ws_device *device
        int fd
        bint direct
        ws_memory memory
        ws_address address
    ctypedef struct ws_link:
        ws_address address
        uint64_t key, ticket
        int64_t nbytes
        bint direct
        int device_fd
    ctypedef struct ws_payload:
        int64_t nbytes, num_copies, page_bytes
        bint on_device
        const ws_copy *copies
        const int64_t *starts
        const ws_page *pages

    const ws_transport ws_shm, ws_verbs, ws_efa, ws_tcp

    int64_t ws_itemsize(int dtype)
    ws_copy ws_copy_of_bytes(int64_t src, int64_t dst, int64_t nbytes)
    bint ws_copy_check(const ws_copy *, int64_t *src_span, int64_t *dst_span)
    int64_t ws_copy_elements(const ws_copy *)

    int64_t ws_link_steps(ws_link *)

    ws_hub *ws_hub_new()
    void ws_hub_free(ws_hub *)
    ws_event *ws_hub_take(ws_hub *)
    void ws_hub_finish(ws_hub *, uint64_t ticket, int error)
    uint64_t ws_hub_peek(ws_hub *)
    bint ws_hub_pop(ws_hub *, uint64_t ticket)
    void ws_hub_tell(ws_hub *)
    void ws_hub_stop(ws_hub *)
    void ws_counter_expect(ws_hub *, uint32_t imm, uint64_t count, uint64_t ticket)
    bint ws_counter_withdraw(ws_hub *, uint32_t imm, uint64_t ticket)
    void ws_counter_forget(ws_hub *, uint32_t imm)
    void ws_counter_arrive(ws_hub *, ws_signal signal, uint64_t region_key)
    void ws_counter_clear(ws_hub *)
    uint64_t ws_counter_read(ws_hub *, uint32_t imm)

    ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes)
    ws_op *ws_op_write(uint64_t ticket, const ws_payload *, int stripe, int stripes, const ws_signal *)

    ws_port *ws_port_open(const ws_transport *, const ws_site *, int64_t ring_bytes, char *error)
    void ws_port_close(ws_port *)
    void ws_port_free(ws_port *)
    int ws_port_listen(ws_port *, ws_inbox *)
    void ws_port_unlisten(ws_port *, ws_inbox *)
    int ws_port_pin(ws_port *, const ws_memory *, ws_pin **)
    void ws_port_unpin(ws_port *, ws_pin *)
    void ws_port_connect(ws_port *, ws_link *)
    void ws_port_disconnect(ws_port *, ws_link *)
    bint ws_port_submit(ws_port *, ws_link *, ws_op *)
    void ws_port_cancel(ws_port *, ws_link *, const uint32_t *imm, uint64_t ticket)
    int ws_port_await(ws_port **ports, int num_ports, ws_hub *, uint32_t imm, uint64_t count)
    void ws_port_recall(ws_port *)

cdef extern from "engine/word.h" nogil:
    int64_t ws_word_read(const int64_t *)
    int64_t ws_word_await(const int64_t *, int64_t old, int *calls)
    void ws_word_call(int *calls, int call)
    enum: WS_WORD_STOP, WS_WORD_WAKE

cdef extern from *:
    """
    #define overflows(index, stride, offset, at) \\
        (__builtin_mul_overflow(index, stride, at) || __builtin_add_overflow(*(at), offset, at))
    """
    bint overflows(int64_t index, int64_t stride, int64_t offset, int64_t *at)
