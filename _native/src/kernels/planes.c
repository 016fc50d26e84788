/* Moves a plane. Where the elements of its rows are not adjacent, it goes tile by tile through the cache. */
#include "rows.h"

#define TILE_BYTES 32768
#define TILE_COLUMN_BYTES 256 /* In a transposed source a column is adjacent bytes, so a tile reads whole lines. */
#define PREFETCH_COLUMNS 16   /* Each of those columns is in another page, where the CPU will not look by itself. */
#define VECTOR_BYTES 16

typedef uint8_t ws_vector __attribute__((vector_size(VECTOR_BYTES)));

static ws_axis limited(ws_axis axis, int64_t first, int64_t limit) {
    axis.extent = smaller(axis.extent - first, limit);
    return axis;
}

WS_INLINE void copy_one_by_one(const char *src, char *dst, ws_axis rows, ws_axis columns, int64_t size) {
    for (int64_t row = 0; row < rows.extent; row++, src += rows.src_stride, dst += rows.dst_stride)
        for (int64_t column = 0; column < columns.extent; column++)
            memcpy(dst + column * columns.dst_stride, src + column * columns.src_stride, size);
}

/* Elements of `a` and `b` in turn, from their first or second halves. It compiles to one instruction. */
WS_INLINE ws_vector zip(ws_vector a, ws_vector b, int half, int size) {
#define BYTE(i) (i / size % 2 ? b : a)[half * VECTOR_BYTES / 2 + i / (2 * size) * size + i % size]
    return (ws_vector){BYTE(0), BYTE(1), BYTE(2),  BYTE(3),  BYTE(4),  BYTE(5),  BYTE(6),  BYTE(7),
                       BYTE(8), BYTE(9), BYTE(10), BYTE(11), BYTE(12), BYTE(13), BYTE(14), BYTE(15)};
#undef BYTE
}

/* Transposes a square of n by n elements, one vector wide, by zipping its two halves log2(n) times. */
WS_INLINE void transpose_square(const char *src, char *dst, int64_t src_stride, int64_t dst_stride, int size) {
    const int n = VECTOR_BYTES / size;
    ws_vector square[VECTOR_BYTES], zipped[VECTOR_BYTES];
    for (int i = 0; i < n; i++) square[i] = LOAD(ws_vector, src + i * src_stride);
    for (int round = 1; round < n; round *= 2) {
        for (int i = 0; i < n / 2; i++) {
            zipped[2 * i] = zip(square[i], square[i + n / 2], 0, size);
            zipped[2 * i + 1] = zip(square[i], square[i + n / 2], 1, size);
        }
        for (int i = 0; i < n; i++) square[i] = zipped[i];
    }
    for (int i = 0; i < n; i++) memcpy(dst + i * dst_stride, &square[i], VECTOR_BYTES);
}

/* Copies a transposed source in squares, and its edges, or any other layout, one by one. */
WS_INLINE void copy_sized(const char *src, char *dst, ws_axis rows, ws_axis columns, int size) {
    int64_t n = VECTOR_BYTES / size, height = 0, width = 0;
    if (rows.src_stride == size && columns.dst_stride == size) {
        height = rows.extent / n * n;
        width = columns.extent / n * n;
    }
    for (int64_t column = 0; column < width; column += n) {
        const char *from = src + column * columns.src_stride;
        for (int64_t ahead = PREFETCH_COLUMNS; ahead < PREFETCH_COLUMNS + n; ahead++)
            for (int64_t at = 0; at < height * size; at += LINE_BYTES)
                __builtin_prefetch(from + ahead * columns.src_stride + at, 0, 2);
        for (int64_t row = 0; row < height; row += n)
            transpose_square(from + row * size, dst + row * rows.dst_stride + column * size, columns.src_stride,
                             rows.dst_stride, size);
    }
    copy_one_by_one(src + width * columns.src_stride, dst + width * columns.dst_stride, limited(rows, 0, height),
                    limited(columns, width, INT64_MAX), size);
    copy_one_by_one(src + height * rows.src_stride, dst + height * rows.dst_stride, limited(rows, height, INT64_MAX),
                    columns, size);
}

static void copy_elements(const char *src, char *dst, ws_axis rows, ws_axis columns, int64_t size) {
    switch (size) {
    case 1: copy_sized(src, dst, rows, columns, 1); break;
    case 2: copy_sized(src, dst, rows, columns, 2); break;
    case 4: copy_sized(src, dst, rows, columns, 4); break;
    case 8: copy_sized(src, dst, rows, columns, 8); break;
    default: copy_sized(src, dst, rows, columns, 16); break;
    }
}

/* Gathers the source into rows, casts those, and scatters the result. A side that has rows already is used in place. */
static void move_tile(const ws_cast *cast, const char *src, char *dst, ws_axis rows, ws_axis columns) {
    _Alignas(LINE_BYTES) char gathered[TILE_BYTES], converted[TILE_BYTES];
    ws_rows tile = {src, dst, rows.extent, columns.extent, rows.src_stride, rows.dst_stride};
    if (columns.src_stride != cast->src_size) {
        tile.src = gathered;
        tile.src_stride = tile.length * cast->src_size;
        copy_elements(src, gathered, (ws_axis){tile.count, rows.src_stride, tile.src_stride},
                      (ws_axis){tile.length, columns.src_stride, cast->src_size}, cast->src_size);
    }
    if (columns.dst_stride == cast->dst_size) {
        ws_move_rows(cast, tile);
        return;
    }
    ws_cast cached = *cast;
    cached.store = WS_CACHED;
    tile.dst = converted;
    tile.dst_stride = tile.length * cast->dst_size;
    ws_move_rows(&cached, tile);
    copy_elements(converted, dst, (ws_axis){tile.count, tile.dst_stride, rows.dst_stride},
                  (ws_axis){tile.length, cast->dst_size, columns.dst_stride}, cast->dst_size);
}

static void move_tiles(const ws_cast *cast, const char *src, char *dst, ws_axis rows, ws_axis columns) {
    int64_t capacity = TILE_BYTES / (cast->src_size > cast->dst_size ? cast->src_size : cast->dst_size);
    int64_t width = smaller(columns.extent, capacity / smaller(rows.extent, TILE_COLUMN_BYTES / cast->src_size));
    int64_t height = capacity / width;
    for (int64_t row = 0; row < rows.extent; row += height)
        for (int64_t column = 0; column < columns.extent; column += width)
            move_tile(cast, src + row * rows.src_stride + column * columns.src_stride,
                      dst + row * rows.dst_stride + column * columns.dst_stride, limited(rows, row, height),
                      limited(columns, column, width));
}

void ws_move_plane(const ws_cast *cast, const char *src, char *dst, ws_axis rows, ws_axis columns) {
    if (columns.src_stride == cast->src_size && columns.dst_stride == cast->dst_size)
        ws_move_rows(cast, (ws_rows){src, dst, rows.extent, columns.extent, rows.src_stride, rows.dst_stride});
    else
        move_tiles(cast, src, dst, rows, columns);
}
