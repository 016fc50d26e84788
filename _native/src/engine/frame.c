#include "frame.h"

#include <errno.h>
#include <string.h>

/* The memory behind `nbytes` at `offset`, if one segment holds all of it. */
static char *locate(const ws_inbox *inbox, int64_t offset, int64_t nbytes) {
    int64_t low = 0, high = inbox->num_segments;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (inbox->segments[middle].offset <= offset) low = middle + 1;
        else high = middle;
    }
    if (low == 0) return NULL;
    const ws_segment *segment = &inbox->segments[low - 1];
    int64_t start = offset - segment->offset;
    return nbytes <= segment->nbytes - start ? (char *)segment->pointer + start : NULL;
}

/* Both take the elements from `*at` on, and give 0 or an errno. */
static int unpack_run(const ws_inbox *inbox, ws_record record, const char **at, const char *end) {
    char *dst = record.nbytes < 0 || record.nbytes > end - *at ? NULL : locate(inbox, record.offset, record.nbytes);
    if (!dst) return EFAULT;
    const char *packed = *at;
    *at += record.nbytes;
    if (inbox->device) {
        ws_copy run = ws_copy_of_bytes(0, record.offset, record.nbytes);
        return inbox->device->unpack(inbox->device, &run, packed, (int64_t)dst, 0, record.nbytes);
    }
    ws_stream_bytes(packed, dst, record.nbytes, NULL);
    return 0;
}

static int unpack_box(const ws_inbox *inbox, int64_t offset, const char **at, const char *end) {
    ws_box_record record;
    if ((size_t)(end - *at) < sizeof record) return EFAULT;
    memcpy(&record, *at, sizeof record);
    const char *packed = *at + sizeof record;

    int64_t src_span, dst_span;
    if (!ws_copy_check(&record.box, &src_span, &dst_span)) return EFAULT;
    int64_t itemsize = ws_itemsize(record.box.dst_dtype);
    if (record.first < 0 || record.count < 0 || record.count > (end - packed) / itemsize) return EFAULT;
    if (record.first > ws_copy_elements(&record.box) - record.count) return EFAULT;
    char *dst = locate(inbox, offset, dst_span);
    if (!dst) return EFAULT;

    *at = packed + record.count * itemsize;
    if (inbox->device)
        return inbox->device->unpack(inbox->device, &record.box, packed, (int64_t)dst, record.first, record.count);
    ws_copy_unpack(&record.box, packed, dst, record.first, record.count);
    return 0;
}

static int unpack(const ws_inbox *inbox, const char *at, const char *end) {
    int error = 0;
    while (at < end && !error) {
        /* Records are copied, because on shm the peer could change the frame after it was checked. */
        ws_record record;
        if ((size_t)(end - at) < sizeof record) return EFAULT;
        memcpy(&record, at, sizeof record);
        at += sizeof record;
        error = record.nbytes == WS_BOXED ? unpack_box(inbox, record.offset, &at, end)
                                          : unpack_run(inbox, record, &at, end);
    }
    return error;
}

int ws_inbox_settle(const ws_inbox *inbox) { return inbox->device ? inbox->device->settle(inbox->device) : 0; }

static void arrive(ws_hub *hub, const ws_inbox *inbox, ws_signal signal) {
    int error = ws_inbox_settle(inbox);
    if (error) ws_counter_spoil(hub, signal.imm, error);
    ws_counter_arrive(hub, signal, inbox->key);
}

void ws_inbox_arrive(ws_hub *hub, const ws_inbox *inbox, uint32_t imm) {
    arrive(hub, inbox, (ws_signal){.imm = imm, .share = WS_WHOLE});
}

void ws_frame_receive(ws_hub *hub, const ws_inbox *inbox, const char *frame, size_t nbytes) {
    ws_frame_header header;
    if (nbytes < sizeof header) return;
    memcpy(&header, frame, sizeof header);
    if (header.key != inbox->key) return;
    const char *body = frame + sizeof header;
    size_t body_bytes = nbytes - sizeof header;

    if (header.kind == WS_FRAME_MESSAGE) {
        if (body_bytes <= WS_MAX_MESSAGE_BYTES) ws_hub_message(hub, body, body_bytes);
    } else if (header.kind >= WS_FRAME_PARCEL && header.kind <= WS_FRAME_LAST) {
        int error = unpack(inbox, body, body + body_bytes);
        ws_store_fence();
        if (error && header.kind != WS_FRAME_PARCEL) ws_counter_spoil(hub, header.signal.imm, error);
        if (header.kind == WS_FRAME_LAST) arrive(hub, inbox, header.signal);
    }
}
