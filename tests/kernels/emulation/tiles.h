// Intel's tile instructions, by the pseudocode of its manual. What would fault on a processor aborts here.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated_loadconfig
#define _tile_release() memset(&tile_unit, 0, sizeof tile_unit)
#define _tile_zero(tile) memset(configured(tile), 0, sizeof(EmulatedTile))
#define _tile_loadd(tile, from, stride) emulated_move(tile, (char *)(from), stride, 0)
#define _tile_stored(tile, to, stride) emulated_move(tile, (char *)(to), stride, 1)
#define _tile_dpbssd(c, a, b) emulated_product(c, a, b, 's')
#define _tile_dpbsud(c, a, b) emulated_product(c, a, b, 'u')
#define _tile_dpbf16ps(c, a, b) emulated_product(c, a, b, 'f')

typedef union {
    int8_t bytes[16][64];
    uint16_t halves[16][32];
    int32_t integers[16][16];
    float floats[16][16];
} EmulatedTile;

static _Thread_local struct {
    struct {
        uint8_t palette, first_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } config;
    EmulatedTile tiles[8];
} tile_unit;

static inline void fault_unless(int condition) {
    if (!condition) {
        abort();
    }
}

static inline void emulated_loadconfig(const void *config) {
    _tile_release();
    memcpy(&tile_unit.config, config, 64);
    fault_unless(tile_unit.config.palette == 1 && !memcmp(&tile_unit.config.first_row, (char[15]){0}, 15));
    for (int tile = 0; tile < 16; tile++) {
        int rows = tile_unit.config.rows[tile], bytes = tile_unit.config.bytes[tile];
        fault_unless(rows <= (tile < 8 ? 16 : 0) && bytes <= 64 && !rows == !bytes);
    }
}

static inline EmulatedTile *configured(int tile) {
    fault_unless(tile_unit.config.palette == 1 && tile_unit.config.rows[tile] > 0);
    return &tile_unit.tiles[tile];
}

static inline void emulated_move(int tile, char *memory, size_t stride, int stores) {
    for (int row = 0; row < tile_unit.config.rows[tile] || row == 0; row++, memory += stride) {
        void *own = configured(tile)->bytes[row];
        memcpy(stores ? memory : own, stores ? own : memory, tile_unit.config.bytes[tile]);
    }
}

__attribute__((optimize("O3"))) static void emulated_product(int c, int a, int b, char kind) {
    EmulatedTile *sums = configured(c), *left = configured(a), *right = configured(b);
    const uint8_t *rows = tile_unit.config.rows;
    const uint16_t *bytes = tile_unit.config.bytes;
    fault_unless(c != a && c != b && a != b);
    fault_unless(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b]);
    for (int m = 0; m < rows[c]; m++) {
        for (int k = 0; k < rows[b]; k++) {
            for (int n = 0; n < bytes[c] / 4; n++) {
                for (int i = 0; i < 4 && kind != 'f'; i++) {
                    int8_t code = right->bytes[k][4 * n + i];
                    sums->integers[m][n] += left->bytes[m][4 * k + i] * (kind == 's' ? code : (uint8_t)code);
                }
                for (int i = 0; i < 2 && kind == 'f'; i++) {
                    union {
                        uint32_t bits;
                        float value;
                    } x = {(uint32_t)left->halves[m][2 * k + i] << 16},
                      y = {(uint32_t)right->halves[k][2 * n + i] << 16};
                    sums->floats[m][n] += x.value * y.value;
                }
            }
        }
    }
}
