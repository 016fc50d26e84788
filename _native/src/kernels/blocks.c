/* Walks a box block by block: first its maximum, and then, while it is in the cache, its values. */
#include "fp8.h"

/* A source whose rows are not adjacent elements is gathered in tiles of up to this many rows and columns. */
#define TILE 128

/* The part of one block that a box has. */
typedef struct {
    const ws_block_box *box;
    int64_t row, column, height, width;
    char *tile;
} ws_block;

static const char *source_at(const ws_block_box *box, int64_t row, int64_t column) {
    return (const char *)(box->src + row * box->src_strides[0] + column * box->src_strides[1]);
}

static bool is_gathered(const ws_block_box *box) { return box->src_strides[1] != size_of(box->src_dtype); }

/* The piece of a block that starts at `row` and `column` in it. The tile may hold it already. */
static ws_rows piece_of(const ws_block *block, int64_t row, int64_t column, bool is_held) {
    const ws_block_box *box = block->box;
    const char *src = source_at(box, block->row + row, block->column + column);
    if (!is_gathered(box)) return (ws_rows){src, NULL, block->height, block->width, box->src_strides[0]};
    int64_t size = size_of(box->src_dtype);
    ws_rows rows = {block->tile, NULL, smaller(block->height - row, TILE), smaller(block->width - column, TILE),
                    TILE * size};
    ws_cast copy = {box->src_dtype, box->src_dtype, size, size, WS_CACHED};
    if (!is_held)
        ws_move_plane(&copy, src, block->tile, (ws_axis){rows.count, box->src_strides[0], rows.src_stride},
                      (ws_axis){rows.length, box->src_strides[1], size});
    return rows;
}

static int64_t piece_extent(const ws_block *block) { return is_gathered(block->box) ? TILE : INT32_MAX; }

static uint32_t largest_in(const ws_block *block, uint32_t largest) {
    for (int64_t step = piece_extent(block), row = 0; row < block->height; row += step) {
        for (int64_t column = 0; column < block->width; column += step) {
            ws_rows rows = piece_of(block, row, column, false);
            uint32_t found = ws_largest(&rows, block->box->src_dtype);
            if (found > largest) largest = found;
        }
    }
    return largest;
}

static uint32_t scale_for(uint32_t largest, bool pow2) {
    if (largest >= FP32_INFINITY) return is_nan(largest) ? FP32_NAN : FP32_INFINITY;
    uint32_t scale = bits_of((largest > bits_of(1e-4f) ? float_of(largest) : 1e-4f) / 448);
    return pow2 ? (scale + 0x7fffff) & FP32_INFINITY : scale;
}

/* The sign of a NaN is up to the processor. These are torch's on x86, where infinity over infinity has it set. */
static void divide_by_not_finite(const ws_rows *rows, int dtype, uint32_t scale) {
    for (int64_t row = 0; row < rows->count; row++) {
        for (int64_t column = 0; column < rows->length; column++) {
            uint32_t x = load_as_fp32(rows->src + row * rows->src_stride + column * size_of(dtype), dtype);
            uint8_t value = (x & ~FP32_SIGN) == FP32_INFINITY ? 0xff : x >> 24 & 0x80;
            rows->dst[row * rows->dst_stride + column] = is_nan(scale) ? 0x7f : value;
        }
    }
}

/* How far on the source of the next block is. */
static intptr_t distance_to_next(const ws_block *block) {
    const ws_block_box *box = block->box;
    if (is_gathered(box)) return 0;
    if (block->column + block->width < box->shape[1]) return block->width * box->src_strides[1];
    return block->height * box->src_strides[0] - block->column * box->src_strides[1];
}

static void quantise(const ws_block *block, uint32_t scale, char *memory) {
    const ws_block_box *box = block->box;
    for (int64_t step = piece_extent(block), row = 0; row < block->height; row += step) {
        for (int64_t column = 0; column < block->width; column += step) {
            ws_rows rows = piece_of(block, row, column, block->height <= step && block->width <= step);
            rows.dst = memory + box->dst + (block->row + row) * box->shape[1] + block->column + column;
            rows.dst_stride = box->shape[1];
            if (scale >= FP32_INFINITY) divide_by_not_finite(&rows, box->src_dtype, scale);
            else ws_quantise_rows(&rows, box->src_dtype, float_of(scale), distance_to_next(block));
        }
    }
}

static int64_t extent_from(const ws_block_box *box, int dim, int64_t start) {
    return smaller(box->block[dim] - (start ? 0 : box->skip[dim]), box->shape[dim] - start);
}

/* Raises the maxima in `raised`, or else quantises into `memory`. */
static void walk(const ws_block_box *box, const uint32_t *maxima, uint32_t *raised, char *memory) {
    _Alignas(LINE_BYTES) char tile[TILE * TILE * sizeof(float)];
    ws_block block = {.box = box, .tile = tile};
    for (int64_t nth = 0; block.row < box->shape[0]; block.row += block.height, nth++) {
        int64_t index = box->scale + nth * box->scale_stride;
        block.height = extent_from(box, 0, block.row);
        for (block.column = 0; block.column < box->shape[1]; block.column += block.width, index++) {
            block.width = extent_from(box, 1, block.column);
            uint32_t largest = largest_in(&block, maxima[index]);
            if (raised) {
                raised[index] = largest;
            } else {
                uint32_t scale = scale_for(largest, box->pow2);
                STORE(uint32_t, memory + index * sizeof scale, scale);
                quantise(&block, scale, memory);
            }
        }
    }
}

void ws_blocks_measure(const ws_block_box *box, uint32_t *maxima) { walk(box, maxima, maxima, NULL); }

void ws_blocks_quantise(const ws_block_box *box, const uint32_t *maxima, char *memory) {
    walk(box, maxima, NULL, memory);
}
