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

static bool unpack(const ws_inbox *inbox, const char *at, const char *end) {
    while (at < end) {
        /* A copy, because on shm the peer could change the frame after it was checked. */
        ws_record record;
        if ((size_t)(end - at) < sizeof record) return false;
        memcpy(&record, at, sizeof record);
        at += sizeof record;

        int64_t src_span, dst_span;
        if (!ws_copy_check(&record.box, &src_span, &dst_span)) return false;
        int64_t itemsize = ws_itemsize(record.box.dst_dtype);
        if (record.first < 0 || record.count < 0 || record.count > (end - at) / itemsize) return false;
        if (record.first > ws_copy_elements(&record.box) - record.count) return false;
        char *dst = locate(inbox, record.box.dst, dst_span);
        if (!dst) return false;

        ws_copy_unpack(&record.box, at, dst, record.first, record.count);
        at += record.count * itemsize;
    }
    return true;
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
        bool whole = unpack(inbox, body, body + body_bytes);
        if (!whole && header.kind != WS_FRAME_PARCEL) ws_counter_spoil(hub, header.imm, EFAULT);
        if (header.kind == WS_FRAME_LAST) ws_counter_arrive(hub, header.imm);
    }
}
