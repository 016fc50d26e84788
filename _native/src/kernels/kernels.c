/* Checks a box, and cuts any range of its elements into planes. */
#include "rows.h"

static const int8_t ITEMSIZES[WS_NUM_DTYPES] = {
    [WS_UINT8] = 1, [WS_INT8] = 1, [WS_INT16] = 2, [WS_INT32] = 4, [WS_INT64] = 8, [WS_BOOL] = 1,
    [WS_FLOAT16] = 2, [WS_BFLOAT16] = 2, [WS_FLOAT32] = 4, [WS_FLOAT64] = 8,
    [WS_FLOAT8_E4M3FN] = 1, [WS_FLOAT8_E5M2] = 1,
    [WS_UINT16] = 2, [WS_UINT32] = 4, [WS_UINT64] = 8, [WS_COMPLEX64] = 8, [WS_COMPLEX128] = 16,
    [WS_FLOAT8_E4M3FNUZ] = 1, [WS_FLOAT8_E5M2FNUZ] = 1, [WS_FLOAT8_E8M0FNU] = 1, [WS_FLOAT4_E2M1FN_X2] = 1,
};

int64_t ws_itemsize(int dtype) { return dtype >= 0 && dtype < WS_NUM_DTYPES ? ITEMSIZES[dtype] : 0; }

int64_t ws_copy_elements(const ws_copy *copy) {
    int64_t elements = 1;
    for (int dim = 0; dim < copy->ndim; dim++) elements *= copy->shape[dim];
    return elements;
}

static bool check_side(const ws_copy *copy, int dtype, const int64_t *strides, int64_t *span) {
    int64_t nbytes = ws_itemsize(dtype), end = nbytes, reach;
    bool empty = false;
    if (!nbytes) return false;
    for (int dim = 0; dim < copy->ndim; dim++) {
        int64_t extent = copy->shape[dim];
        if (extent < 0 || strides[dim] < 0) return false;
        if (extent == 0)
            empty = true;
        else if (__builtin_mul_overflow(nbytes, extent, &nbytes) ||
                 __builtin_mul_overflow(extent - 1, strides[dim], &reach) || __builtin_add_overflow(end, reach, &end))
            return false;
    }
    *span = empty ? 0 : end;
    return true;
}

bool ws_copy_check(const ws_copy *copy, int64_t *src_span, int64_t *dst_span) {
    return copy->ndim >= 1 && copy->ndim <= WS_MAX_DIMS &&
           check_side(copy, copy->src_dtype, copy->src_strides, src_span) &&
           check_side(copy, copy->dst_dtype, copy->dst_strides, dst_span) &&
           ws_castable(copy->src_dtype, copy->dst_dtype);
}

/* A box on the move. Offsets count from `src` and `dst`. */
typedef struct {
    ws_cast cast;
    const char *src;
    char *dst;
    int ndim;
    const int64_t *shape, *src_strides, *dst_strides;
    const char *next; /* What will be read after the box, or NULL. */
} ws_box;

static void move_planes(const ws_box *box, const char *src, char *dst, const ws_axis *axes, int ndim) {
    if (ndim == 1) {
        ws_axis one_row = {.extent = 1, .src_stride = box->next ? (intptr_t)box->next - (intptr_t)src : 0};
        ws_move_plane(&box->cast, src, dst, one_row, axes[0]);
    } else if (ndim == 2) {
        ws_move_plane(&box->cast, src, dst, axes[0], axes[1]);
    } else {
        for (int64_t i = 0; i < axes->extent; i++)
            move_planes(box, src + i * axes->src_stride, dst + i * axes->dst_stride, axes + 1, ndim - 1);
    }
}

/* Moves `extent` whole slices along `dim`, in whatever order is fastest. */
static void move_slices(const ws_box *box, int dim, int64_t extent, int64_t src_offset, int64_t dst_offset) {
    ws_axis axes[WS_MAX_DIMS];
    int ndim = 0;
    axes[ndim++] = (ws_axis){extent, box->src_strides[dim], box->dst_strides[dim]};
    while (++dim < box->ndim) axes[ndim++] = (ws_axis){box->shape[dim], box->src_strides[dim], box->dst_strides[dim]};
    /* A tile reads whole cache lines only if the source's adjacent dimension is one of the plane's two. */
    for (int i = 0; i < ndim - 2; i++) {
        if (axes[i].src_stride == box->cast.src_size && axes[i].extent > 1) {
            ws_axis adjacent = axes[i];
            axes[i] = axes[ndim - 2];
            axes[ndim - 2] = adjacent;
        }
    }
    move_planes(box, box->src + src_offset, box->dst + dst_offset, axes, ndim);
}

/* Moves a range of the dimensions from `dim` inwards: the end of one slice, whole slices, and the start of another. */
static void move_range(const ws_box *box, int dim, int64_t first, int64_t count, int64_t src_offset,
                       int64_t dst_offset) {
    int64_t per_slice = 1;
    for (int inner = dim + 1; inner < box->ndim; inner++) per_slice *= box->shape[inner];
    while (count > 0) {
        int64_t slice = first / per_slice, within = first % per_slice, moved;
        int64_t src = src_offset + slice * box->src_strides[dim], dst = dst_offset + slice * box->dst_strides[dim];
        if (within == 0 && count >= per_slice) {
            moved = count - count % per_slice;
            move_slices(box, dim, count / per_slice, src, dst);
        } else {
            moved = smaller(count, per_slice - within);
            move_range(box, dim + 1, within, moved, src, dst);
        }
        first += moved;
        count -= moved;
    }
}

static ws_box box_of(const ws_copy *copy, int src_dtype, const char *src, char *dst, ws_store store) {
    ws_cast cast = {src_dtype, copy->dst_dtype, ITEMSIZES[src_dtype], ITEMSIZES[copy->dst_dtype], store};
    return (ws_box){cast, src, dst, copy->ndim, copy->shape, copy->src_strides, copy->dst_strides};
}

static const int64_t *packed_strides(const ws_copy *copy, int64_t *strides) {
    int64_t stride = ITEMSIZES[copy->dst_dtype];
    for (int dim = copy->ndim - 1; dim >= 0; dim--) {
        strides[dim] = stride;
        stride *= copy->shape[dim];
    }
    return strides;
}

void ws_copy_run(const ws_copy *copy, const char *src, char *dst, int64_t first, int64_t count, ws_store store) {
    ws_copy_run_before(copy, src, dst, first, count, store, NULL);
}

void ws_copy_run_before(const ws_copy *copy, const char *src, char *dst, int64_t first, int64_t count, ws_store store,
                        const char *next) {
    ws_box box = box_of(copy, copy->src_dtype, src, dst, store);
    box.next = next;
    move_range(&box, 0, first, count, 0, 0);
}

void ws_copy_pack(const ws_copy *copy, const char *src, char *packed, int64_t first, int64_t count) {
    int64_t strides[WS_MAX_DIMS];
    ws_box box = box_of(copy, copy->src_dtype, src, packed, WS_CACHED);
    box.dst_strides = packed_strides(copy, strides);
    move_range(&box, 0, first, count, 0, -first * box.cast.dst_size);
}

void ws_copy_unpack(const ws_copy *copy, const char *packed, char *dst, int64_t first, int64_t count) {
    int64_t strides[WS_MAX_DIMS];
    ws_box box = box_of(copy, copy->dst_dtype, packed, dst, WS_STREAMING);
    box.src_strides = packed_strides(copy, strides);
    move_range(&box, 0, first, count, -first * box.cast.src_size, 0);
    ws_store_fence();
}
