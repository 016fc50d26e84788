/* Moves a plane. Where the elements of its rows are not adjacent, it goes tile by tile through the L1 cache. */
#include "kernels_rows.h"

#define TILE_BYTES 16384
#define TILE_SOURCE_BYTES 128

WS_INLINE void copy_sized(const char *src, char *dst, ws_axis rows, ws_axis columns, int64_t size) {
    for (int64_t row = 0; row < rows.extent; row++, src += rows.src_stride, dst += rows.dst_stride)
        for (int64_t column = 0; column < columns.extent; column++)
            memcpy(dst + column * columns.dst_stride, src + column * columns.src_stride, size);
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

static ws_axis limited(ws_axis axis, int64_t first, int64_t limit) {
    axis.extent = smaller(axis.extent - first, limit);
    return axis;
}

static void move_tiles(const ws_cast *cast, const char *src, char *dst, ws_axis rows, ws_axis columns) {
    int64_t capacity = TILE_BYTES / (cast->src_size > cast->dst_size ? cast->src_size : cast->dst_size);
    int64_t width = smaller(columns.extent, capacity / smaller(rows.extent, TILE_SOURCE_BYTES / cast->src_size));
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
