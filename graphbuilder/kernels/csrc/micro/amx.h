// Intel's tile unit. It multiplies a tile of rows by a tile of words, which is laid out as a panel is.
//
// Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 words. The instructions take their numbers as literals.
#pragma once

#include "vector.h"

enum { AMX_ROWS = 16, AMX_BYTES = 64 };

typedef struct {
    uint8_t palette, first_row, unused[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

// A constant, since compilers have dropped the stores that fill one on the stack.
#define TILES_OF_DEPTH(words) \
    { \
        .palette = 1, .row_bytes = {AMX_BYTES,   AMX_BYTES,   AMX_BYTES, AMX_BYTES, \
                                    4 * (words), 4 * (words), AMX_BYTES, AMX_BYTES}, \
        .rows = {AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, (words), (words)} \
    }

// gcc does not know that a tile's load or store touches memory. This keeps other accesses on their side.
INLINE void tile_fence(void) { __asm__ volatile("" ::: "memory"); }

// The shapes belong to a thread, and other libraries set their own, so each product starts with this.
INLINE void start_tiles(const TileShapes *shapes) {
    _tile_loadconfig(shapes);
    tile_fence();
}

INLINE void clear_sum_tiles(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

// The sums of the tiles of rows 4 and 5 with the words of tile 6 go to `first`, and with tile 7 to `second`.
INLINE void store_sum_tiles(void *first, void *second) {
    tile_fence();
    _tile_stored(0, first, AMX_BYTES);
    _tile_stored(1, (char *)first + (size_t)AMX_ROWS * AMX_BYTES, AMX_BYTES);
    _tile_stored(2, second, AMX_BYTES);
    _tile_stored(3, (char *)second + (size_t)AMX_ROWS * AMX_BYTES, AMX_BYTES);
    tile_fence();
}

// Multiplies both tiles of rows by both tiles of words, with one of the tile unit's instructions.
#define MULTIPLY_TILES(instruction) \
    do { \
        instruction(0, 4, 6); \
        instruction(1, 5, 6); \
        instruction(2, 4, 7); \
        instruction(3, 5, 7); \
    } while (0)
