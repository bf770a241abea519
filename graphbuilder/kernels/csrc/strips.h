// How vectors of any width cover the panels of matmul.h.
//
// A matmul kernel works on a strip of two vectors: half a panel on NEON, one on AVX2, and two on AVX-512.
#pragma once

#include "matmul.h"
#include "vector.h"

enum {
    STRIP_VECTORS = 2,
    STRIP = STRIP_VECTORS * LANES,
    STRIP_PANELS = STRIP > (int)PANEL ? 2 : 1,
    MAX_STRIPS = STREAMS * PANEL / STRIP,
    MAX_STRIP_ROWS = 12,
};

typedef struct {
    const uint8_t *blocks;
    // How far the second panel is from the first. Where there is none, the first is read twice.
    size_t apart;
    // Where in its panel the strip starts.
    size_t first_output;
    Sums *sums;
} Strip;

INLINE size_t count_strips(Panels panels) { return divide_up(panels.count * PANEL, STRIP); }

INLINE Strip strip_at(Panels panels, size_t index, Sums *sums) {
    size_t panel = index * STRIP / PANEL;
    return (Strip){panels.blocks + panel * panels.stride, panel + 1 < panels.count ? panels.stride : 0,
                   index * STRIP % PANEL, sums + panel};
}

// Where vector `v` of a strip lies, from the start of a panel's array of such items.
INLINE size_t vector_offset(Strip strip, size_t v, size_t item_bytes) {
    return STRIP_PANELS > 1 ? v * strip.apart : (strip.first_output + v * LANES) * item_bytes;
}

INLINE float *sum_at(Strip strip, size_t row, size_t v) {
    return STRIP_PANELS > 1 ? strip.sums[v].rows[row]
                            : strip.sums->rows[row] + strip.first_output + v * LANES;
}

INLINE void prefetch_strip(Strip strip, const uint8_t *from, const size_t bytes) {
    UNROLL for (size_t i = 0; i < STRIP_PANELS; i++) {
        prefetch(from, i * strip.apart + PREFETCH_BYTES, bytes);
    }
}

// A strip's sums for a tile, while they are in registers.
typedef struct {
    vfloat rows[MAX_STRIP_ROWS][STRIP_VECTORS];
} StripSums;

INLINE void clear_sums(const size_t rows, StripSums *sums) {
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) { sums->rows[row][v] = splat(0); }
    }
}

INLINE void store_sums(const size_t rows, const StripSums *sums, Strip strip, size_t first_row) {
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
            store(sum_at(strip, first_row + row, v), sums->rows[row][v]);
        }
    }
}

// The fast Walsh-Hadamard transform of HADAMARD numbers, scaled to keep their length.
INLINE void rotate_hadamard(vfloat x[HADAMARD / LANES]) {
    enum { VECTORS = HADAMARD / LANES };
    UNROLL for (size_t round = 1; round < HADAMARD; round *= 2) {
        vfloat next[VECTORS];
        UNROLL for (size_t i = 0; i < VECTORS / 2; i++) {
            vfloat even = even_lanes(x[2 * i], x[2 * i + 1]), odd = odd_lanes(x[2 * i], x[2 * i + 1]);
            next[i] = even + odd;
            next[VECTORS / 2 + i] = even - odd;
        }
        UNROLL for (size_t i = 0; i < VECTORS; i++) { x[i] = round == 1 ? next[i] / 8 : next[i]; }
    }
}

// The block of a row that starts at input `first`, padded and rotated as the weights were. It may lie in
// `copy`.
INLINE const float *block_of_row(const Header *header, const float *row, size_t first,
                                 vfloat copy[MAX_BLOCK / LANES]) {
    size_t size = header->block_inputs;
    if (first + size <= header->inputs && !header->is_rotated) {
        return row + first;
    }
    memset(copy, 0, size * sizeof(float));
    memcpy(copy, row + first, min_size(size, header->inputs - first) * sizeof(float));
    for (size_t i = 0; header->is_rotated && i < size; i += HADAMARD) {
        rotate_hadamard(copy + i / LANES);
    }
    return (const float *)copy;
}
