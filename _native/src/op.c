#include "op.h"

#include <string.h>

/* A shorter run costs more as a write of its own than as a record in a parcel. */
#define MIN_WRITE_BYTES (64 << 10)

static int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes) {
    ws_op *op = ws_new(sizeof *op + nbytes);
    op->ticket = ticket;
    op->message_bytes = nbytes;
    memcpy(op->message, message, nbytes);
    return op;
}

ws_op *ws_op_copies(uint64_t ticket, const ws_copy *copies, int64_t num_copies, bool signals, uint32_t imm) {
    ws_op *op = ws_new(sizeof *op);
    op->ticket = ticket;
    op->message_bytes = -1;
    op->copy = copies;
    op->end = copies + num_copies;
    op->signals = signals;
    op->imm = imm;
    return op;
}

/* How many more elements of the current copy fit in `room_bytes`. */
static int64_t fitting(const ws_op *op, int64_t room_bytes) {
    return min(ws_copy_elements(op->copy) - op->sent, room_bytes / ws_itemsize(op->copy->dst_dtype));
}

/* Moves on by `count` elements, and returns their bytes. */
static int64_t advance(ws_op *op, int64_t count) {
    int64_t nbytes = count * ws_itemsize(op->copy->dst_dtype);
    op->sent += count;
    if (op->sent == ws_copy_elements(op->copy)) {
        op->copy++;
        op->sent = 0;
    }
    return nbytes;
}

void ws_op_store(ws_op *op, char *mapped) {
    for (int64_t stored = 0; op->copy < op->end && stored < WS_PIECE_BYTES;) {
        int64_t count = fitting(op, WS_PIECE_BYTES);
        const ws_copy *copy = op->copy;
        const char *next = copy + 1 < op->end ? (const char *)copy[1].src : NULL;
        ws_copy_run_before(copy, (const char *)copy->src, mapped + copy->dst, op->sent, count, WS_STREAMING, next);
        stored += advance(op, count);
    }
    ws_store_fence();
}

/* The length of the copy's destination if that is one run, and otherwise 0. */
static int64_t run_bytes(const ws_copy *copy) {
    int64_t nbytes = ws_itemsize(copy->dst_dtype);
    for (int dim = copy->ndim - 1; dim >= 0; nbytes *= copy->shape[dim--])
        if (copy->dst_strides[dim] != nbytes) return 0;
    return nbytes;
}

static bool continues(const ws_copy *copy, int64_t offset) { return copy->dst == offset && run_bytes(copy); }

/* Whether the current copy, with the neighbours that continue it, goes as one-sided writes. */
static bool starts_write(const ws_op *op, const ws_link *link) {
    if (!link->direct) return false;
    int64_t nbytes = 0;
    for (const ws_copy *copy = op->copy; copy < op->end && continues(copy, op->copy->dst + nbytes); copy++) {
        nbytes += run_bytes(copy);
        if (nbytes >= MIN_WRITE_BYTES || copy + 1 == op->end) return true;
    }
    return false;
}

/* Whether the transport can read the current copy's source as it lies. */
static bool goes_unpacked(const ws_op *op) {
    const ws_copy *copy = op->copy;
    return copy->src_dtype == copy->dst_dtype && copy->ndim == 1 && copy->src_strides[0] == copy->dst_strides[0] &&
           run_bytes(copy) >= MIN_WRITE_BYTES;
}

bool ws_op_needs_slot(const ws_op *op, const ws_link *link) {
    return op->copy != op->end && !(link->direct && goes_unpacked(op));
}

static int64_t pack(ws_op *op, char *packed, int64_t count) {
    ws_copy_pack(op->copy, (const char *)op->copy->src, packed, op->sent, count);
    return advance(op, count);
}

static void cut_write(ws_op *op, ws_piece *piece) {
    int64_t skipped_bytes = op->sent * ws_itemsize(op->copy->dst_dtype), count;
    piece->offset = op->copy->dst + skipped_bytes;
    if (!piece->slot) {
        piece->bytes = (const char *)op->copy->src + skipped_bytes;
        piece->nbytes = advance(op, fitting(op, WS_PIECE_BYTES));
        return;
    }
    piece->bytes = piece->slot;
    while ((count = fitting(op, WS_PIECE_BYTES - piece->nbytes))) {
        piece->nbytes += pack(op, piece->slot + piece->nbytes, count);
        if (op->copy == op->end || op->sent || goes_unpacked(op)) break;
        if (!continues(op->copy, piece->offset + piece->nbytes)) break;
    }
}

/* Fills a slot with records, and returns how many bytes of it are in use. */
static int64_t cut_parcel(ws_op *op, const ws_link *link, char *slot) {
    int64_t used = sizeof(ws_frame_header), count;
    do {
        if ((count = fitting(op, WS_PIECE_BYTES - used - (int64_t)sizeof(ws_record))) <= 0) break;
        ws_record record = {*op->copy, op->sent, count};
        record.box.src = 0;
        memcpy(slot + used, &record, sizeof record);
        used += sizeof record;
        used += pack(op, slot + used, count);
    } while (op->copy < op->end && !(link->direct && run_bytes(op->copy) >= MIN_WRITE_BYTES));
    return used;
}

void ws_op_cut(ws_op *op, const ws_link *link, ws_piece *piece) {
    if (op->copy != op->end && starts_write(op, link)) {
        cut_write(op, piece);
        op->cut = op->copy == op->end;
        piece->signals = op->cut && op->signals;
        piece->imm = op->imm;
        return;
    }
    char *frame = piece->slot ? piece->slot : (char *)op + offsetof(ws_op, header);
    ws_frame_header header = {link->key, WS_FRAME_MESSAGE, op->imm};
    if (op->message_bytes >= 0) {
        piece->nbytes = sizeof header + op->message_bytes;
    } else {
        piece->nbytes = piece->slot ? cut_parcel(op, link, frame) : (int64_t)sizeof header;
        header.kind = !op->signals ? WS_FRAME_PARCEL : op->copy == op->end ? WS_FRAME_LAST : WS_FRAME_PART;
    }
    memcpy(frame, &header, sizeof header);
    piece->bytes = frame;
    piece->offset = -1;
    op->cut = op->copy == op->end;
}
