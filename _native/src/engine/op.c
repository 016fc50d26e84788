#include "op.h"

#include <errno.h>
#include <string.h>

#include "sources.h"

#define MAX_RECORD_BYTES (int64_t)(sizeof(ws_record) + sizeof(ws_box_record))

/* ---- Making operations ---- */

static ws_op *new_op(uint64_t ticket, int kind, int64_t message_bytes) {
    ws_op *op = ws_new(sizeof *op + message_bytes);
    op->ticket = ticket;
    op->kind = kind;
    op->message_bytes = message_bytes;
    return op;
}

ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes) {
    ws_op *op = new_op(ticket, WS_OP_MESSAGE, nbytes);
    memcpy(op->message, message, nbytes);
    return op;
}

ws_op *ws_op_flush(uint64_t ticket) { return new_op(ticket, WS_OP_FLUSH, 0); }

static void turn_to(ws_op *op, const ws_page *page) {
    op->page = page;
    op->page_copy.src = page->source;
    op->page_copy.dst = page->offset;
}

/* Moves to the element that holds byte `position` of the payload, and returns where that element begins. */
static int64_t seek(ws_op *op, const ws_payload *payload, int64_t position) {
    if (position == payload->nbytes) return position;
    if (payload->pages) {
        op->page_copy = ws_copy_of_bytes(0, 0, payload->page_bytes);
        op->copy = &op->page_copy;
        turn_to(op, payload->pages + position / payload->page_bytes);
        op->sent = position % payload->page_bytes;
        return position;
    }
    int64_t low = 0, high = payload->num_copies;
    while (high - low > 1) *(payload->starts[(low + high) / 2] <= position ? &low : &high) = (low + high) / 2;
    op->copy = payload->copies + low;
    int64_t itemsize = ws_itemsize(op->copy->dst_dtype);
    op->sent = (position - payload->starts[low]) / itemsize;
    return payload->starts[low] + op->sent * itemsize;
}

static int64_t stripe_start(const ws_payload *payload, int stripe, int stripes) {
    return stripe == stripes ? payload->nbytes : (payload->nbytes / stripes * stripe) & -4096;
}

ws_op *ws_op_write(uint64_t ticket, const ws_payload *payload, int stripe, int stripes, const ws_signal *signal) {
    ws_op *op = new_op(ticket, WS_OP_WRITE, 0);
    int64_t end = seek(op, payload, stripe_start(payload, stripe + 1, stripes));
    op->left_bytes = end - seek(op, payload, stripe_start(payload, stripe, stripes));
    op->on_device = payload->on_device;
    if ((op->signals = signal)) op->signal = *signal;
    return op;
}

/* ---- Moving through the payload ---- */

static int64_t itemsize(const ws_op *op) { return ws_itemsize(op->copy->dst_dtype); }

/* How many more elements of the current copy fit in `room_bytes`. */
static int64_t fitting(const ws_op *op, int64_t room_bytes) {
    return smaller(ws_copy_elements(op->copy) - op->sent, smaller(room_bytes, op->left_bytes) / itemsize(op));
}

/* Moves on by `count` elements, and returns their bytes. */
static int64_t advance(ws_op *op, int64_t count) {
    int64_t nbytes = count * itemsize(op);
    op->sent += count;
    op->left_bytes -= nbytes;
    if (op->left_bytes && op->sent == ws_copy_elements(op->copy)) {
        if (op->page) turn_to(op, op->page + 1);
        else op->copy++;
        op->sent = 0;
    }
    return nbytes;
}

/* Both return the bytes that they stored. */
static int64_t store_pages(ws_op *op, char *mapped, int64_t count) {
    int64_t page_bytes = op->page_copy.shape[0];
    ws_stream_pages(op->page, count, page_bytes, mapped);
    if (op->left_bytes -= count * page_bytes) turn_to(op, op->page + count);
    return count * page_bytes;
}

static int64_t store_elements(ws_op *op, char *mapped) {
    const ws_copy *copy = op->copy;
    int64_t count = fitting(op, WS_PIECE_BYTES);
    bool is_final = op->page || op->left_bytes <= (ws_copy_elements(copy) - op->sent) * itemsize(op);
    const char *next = is_final ? NULL : (const char *)copy[1].src;
    ws_copy_run_before(copy, (const char *)copy->src, mapped + copy->dst, op->sent, count, WS_STREAMING, next);
    return advance(op, count);
}

void ws_op_store(ws_op *op, char *mapped) {
    for (int64_t stored = 0; op->left_bytes && stored < WS_PIECE_BYTES;) {
        int64_t pages = op->page && !op->sent ? smaller(op->left_bytes, WS_PIECE_BYTES) / op->page_copy.shape[0] : 0;
        stored += pages ? store_pages(op, mapped, pages) : store_elements(op, mapped);
    }
    ws_store_fence();
}

static int64_t pack(ws_op *op, char *packed, int64_t count) {
    if (op->page) memcpy(packed, (const char *)op->copy->src + op->sent, count);
    else ws_copy_pack(op->copy, (const char *)op->copy->src, packed, op->sent, count);
    return advance(op, count);
}

/* ---- Runs ---- */

/* How many elements at a time lie next to each other, on the side that has these strides. */
static int64_t run_length(const ws_copy *copy, const int64_t *strides) {
    int64_t length = 1, size = ws_itemsize(copy->dst_dtype);
    for (int dim = copy->ndim - 1; dim >= 0 && (strides[dim] == length * size || copy->shape[dim] == 1); dim--)
        length *= copy->shape[dim];
    return length;
}

static int64_t dst_run(const ws_copy *copy) { return run_length(copy, copy->dst_strides); }
static bool is_one_run(const ws_copy *copy) { return dst_run(copy) == ws_copy_elements(copy); }

/* The same on both sides at once. 0 if the elements need a cast. */
static int64_t plain_run(const ws_copy *copy) {
    return copy->src_dtype == copy->dst_dtype ? smaller(dst_run(copy), run_length(copy, copy->src_strides)) : 0;
}

/* From the current copy's first element to its next, on one side. */
static int64_t distance(const ws_op *op, const int64_t *strides) {
    int64_t nbytes = 0, index = op->sent;
    for (int dim = op->copy->ndim - 1; index; index /= op->copy->shape[dim--])
        nbytes += index % op->copy->shape[dim] * strides[dim];
    return nbytes;
}

static const char *next_source(const ws_op *op) {
    return (const char *)op->copy->src + distance(op, op->copy->src_strides);
}

static int64_t next_offset(const ws_op *op) { return op->copy->dst + distance(op, op->copy->dst_strides); }

/* Whether the next elements, with the copies or pages that continue them, go as a one-sided write. */
static bool starts_write(const ws_op *op, const ws_link *link) {
    if (!link->direct) return false;
    int64_t skipped_bytes = op->sent * itemsize(op), nbytes = dst_run(op->copy) * itemsize(op);
    if (!is_one_run(op->copy)) return nbytes >= link->traits->min_run_bytes;
    for (int64_t ahead = 1; nbytes < link->traits->min_run_bytes && nbytes - skipped_bytes < op->left_bytes; ahead++) {
        const ws_copy *copy = op->page ? op->copy : op->copy + ahead;
        if ((op->page ? op->page[ahead].offset : copy->dst) != op->copy->dst + nbytes || !is_one_run(copy)) return false;
        nbytes += ws_copy_elements(copy) * ws_itemsize(copy->dst_dtype);
    }
    return true;
}

/* How many of the next elements the transport should read where they lie, and through which pin. */
static int64_t unpacked(const ws_op *op, const ws_link *link, ws_pin **pin) {
    int64_t run = link->direct ? plain_run(op->copy) : 0;
    if (!run) return 0;
    int64_t count = smaller(run - op->sent % run, op->left_bytes / itemsize(op));
    bool pays = run * itemsize(op) >= link->traits->min_run_bytes || count * itemsize(op) == op->left_bytes;
    if (!pays && !op->on_device) return 0;
    if (!link->sources->transport->pin) return op->on_device ? 0 : count;
    return (*pin = ws_sources_find(link->sources, next_source(op), count * itemsize(op))) ? count : 0;
}

/* ---- Pieces ---- */

/* Adds a run, or lengthens the last one. False if the piece is full. */
static bool add_run(ws_piece *piece, ws_run run) {
    ws_run *last = piece->num_runs ? &piece->runs[piece->num_runs - 1] : NULL;
    if (last && last->source + last->nbytes == run.source && last->offset + last->nbytes == run.offset)
        last->nbytes += run.nbytes;
    else if (piece->num_runs < piece->link->traits->max_runs) piece->runs[piece->num_runs++] = run;
    else return false;
    piece->nbytes += run.nbytes;
    return true;
}

static void cut_unpacked(ws_op *op, ws_piece *piece, ws_pin *first) {
    if ((piece->pin = first)) {
        first->users++;
        piece->handle = first->handle;
    }
    ws_pin *pin = NULL;
    for (int64_t count; op->left_bytes && (count = unpacked(op, piece->link, &pin)) && pin == first; advance(op, count)) {
        count = smaller(count, (piece->link->traits->max_write_bytes - piece->nbytes) / itemsize(op));
        if (!count || !add_run(piece, (ws_run){next_source(op), next_offset(op), count * itemsize(op)})) break;
    }
}

static void cut_packed(ws_op *op, ws_piece *piece) {
    ws_pin *pin;
    for (int64_t end = -1; op->left_bytes;) {
        int64_t run = dst_run(op->copy), offset = next_offset(op);
        int64_t count = smaller(fitting(op, piece->slot_bytes - piece->nbytes), run - op->sent % run);
        bool continues = offset == end && is_one_run(op->copy);
        if (!count || !(continues || starts_write(op, piece->link))) break;
        if (piece->nbytes && count * itemsize(op) >= piece->link->traits->min_run_bytes && unpacked(op, piece->link, &pin))
            break;
        char *packed = piece->slot + piece->nbytes;
        if (!add_run(piece, (ws_run){packed, offset, count * itemsize(op)})) break;
        end = offset + pack(op, packed, count);
    }
}

/* Fills a slot with records, and returns how many bytes of it are in use. */
static int64_t cut_parcel(ws_op *op, const ws_piece *piece) {
    const ws_link *link = piece->link;
    int64_t used = sizeof(ws_frame_header), count;
    do {
        if ((count = fitting(op, piece->slot_bytes - used - MAX_RECORD_BYTES)) <= 0) break;
        bool boxed = !is_one_run(op->copy);
        ws_record record = {boxed ? op->copy->dst : next_offset(op), boxed ? WS_BOXED : count * itemsize(op)};
        memcpy(piece->slot + used, &record, sizeof record);
        used += sizeof record;
        if (boxed) {
            ws_box_record box = {*op->copy, op->sent, count};
            box.box.src = 0;
            memcpy(piece->slot + used, &box, sizeof box);
            used += sizeof box;
        }
        used += pack(op, piece->slot + used, count);
    } while (op->left_bytes && !(link->direct && dst_run(op->copy) * itemsize(op) >= link->traits->min_run_bytes));
    return used;
}

static bool cut_frame(ws_op *op, ws_piece *piece) {
    ws_sources *sources = piece->link->sources;
    ws_frame_header header = {piece->link->key, WS_FRAME_MESSAGE, op->signal};
    int64_t nbytes = sizeof header + op->message_bytes;
    char *frame = (char *)op + offsetof(ws_op, header);
    if (op->left_bytes) {
        /* Room for the records of a few dozen copies. More take a second parcel. */
        if (!ws_sources_stage(sources, piece, op->left_bytes + WS_SMALL_SLOT_BYTES / 2)) return false;
        nbytes = cut_parcel(op, piece);
        frame = piece->slot;
    } else if (sources->transport->pin) {
        if (!ws_sources_stage(sources, piece, nbytes)) return false;
        frame = memcpy(piece->slot, frame, nbytes);
    }
    if (op->kind == WS_OP_WRITE)
        header.kind = !op->signals ? WS_FRAME_PARCEL : op->left_bytes ? WS_FRAME_PART : WS_FRAME_LAST;
    memcpy(frame, &header, sizeof header);
    piece->kind = WS_FRAME;
    piece->runs[piece->num_runs++] = (ws_run){frame, 0, piece->nbytes = nbytes};
    op->cut = !op->left_bytes;
    return true;
}

bool ws_op_cut(ws_op *op, ws_piece *piece) {
    ws_link *link = piece->link;
    ws_pin *pin = NULL;
    if (op->kind == WS_OP_FLUSH) {
        piece->kind = WS_FLUSH;
        return op->cut = true;
    }
    if (op->left_bytes && unpacked(op, link, &pin)) {
        cut_unpacked(op, piece, pin);
    } else if (op->left_bytes && op->on_device) {
        link->error = ENOTSUP;
        return false;
    } else if (op->left_bytes && starts_write(op, link)) {
        if (!ws_sources_stage(link->sources, piece, op->left_bytes)) return false;
        cut_packed(op, piece);
    } else {
        return cut_frame(op, piece);
    }
    /* A write has room for an immediate, but not for a share, which then follows in a frame. */
    op->cut = !op->left_bytes && (!op->signals || op->signal.share == WS_WHOLE);
    piece->kind = WS_WRITE;
    piece->signals = op->cut && op->signals;
    piece->imm = op->signal.imm;
    return true;
}
