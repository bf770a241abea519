// The templates from which attention's kernels make their products.
#pragma once

#include "attention_tiles.h"

enum {
    PATCH_ROWS = 6,
    // A patch of few rows is wider, so that it has enough sums that do not wait for each other.
    PATCH_VECTORS = REGISTERS == 32 ? 4 : 2,
    WIDEST_PATCH = 4,
    KEYS_AT_ONCE = LANES < 8 ? LANES : 8,
    // A product prefetches after so many words of its depth.
    STEP_DEPTH = 32,
};

// What the two operands of a product are. With WIDENED_CODES, floats meet int16 codes that become floats.
typedef enum { FLOAT_WORDS, INT16_PAIRS, WIDENED_CODES } Words;

// A template uses one of the two. gcc would spill a single vector that is cast to and fro.
typedef struct {
    vfloat floats;
    vint integers;
} WordSums;

INLINE void add_products(const Words words, WordSums *sums, vint a, vint b) {
    if (words == INT16_PAIRS) {
        sums->integers = dot_int16(sums->integers, a, b);
    } else {
        sums->floats = multiply_add((vfloat)a, (vfloat)b, sums->floats);
    }
}

INLINE vfloat as_floats(const Words words, WordSums sums) {
    return words == INT16_PAIRS ? to_floats(sums.integers) : sums.floats;
}

// Spreads the prefetches of an Upcoming evenly over the steps of a loop.
typedef struct {
    Upcoming left;
    size_t step_pieces;
} Prefetcher;

INLINE Prefetcher spread(Upcoming upcoming, size_t steps) {
    return (Prefetcher){upcoming, divide_up(upcoming.pieces, steps)};
}

INLINE void advance(Prefetcher *ahead) {
    Upcoming *left = &ahead->left;
    for (size_t i = 0; left->pieces > 0 && i < ahead->step_pieces; i++, left->pieces--) {
        for (size_t at = 0; at < left->bytes; at += PREFETCHED_AT_ONCE) {
            prefetch(left->start, at, PREFETCHED_AT_ONCE);
        }
        left->start += left->stride;
    }
}

// c[rows, width] = a[rows, depth] @ b[depth, width]. Integer sums are multiplied by their row's scale. Then
// they are either added to c times `kept`, or else multiplied by their column's scale.
typedef struct {
    Rows a, b, c;
    size_t rows, depth, width;
    const float *row_scales, *column_scales, *kept;
} TileProduct;

INLINE void store_sums(const Words words, const TileProduct *product, size_t row, size_t column,
                       vfloat sums) {
    float *c = product->c.data + row * product->c.stride + column;
    sums = words == INT16_PAIRS ? sums * product->row_scales[row] : sums;
    if (product->kept) {
        sums = multiply_add(load(c), splat(product->kept[row]), sums);
    } else if (words == INT16_PAIRS) {
        sums *= load(product->column_scales + column);
    }
    store(c, sums);
}

INLINE void add_word(const size_t rows, const size_t vectors, const Words words, const float *a,
                     size_t a_stride, const float *b, WordSums sums[PATCH_ROWS][WIDEST_PATCH]) {
    vint across[WIDEST_PATCH];
    UNROLL for (size_t v = 0; v < vectors; v++) {
        across[v] = words == WIDENED_CODES ? (vint)to_floats(load_int16(b + v * LANES / 2))
                                           : load_ints(b + v * LANES);
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
        vint factor = splat_word(a + row * a_stride);
        UNROLL for (size_t v = 0; v < vectors; v++) { add_products(words, &sums[row][v], factor, across[v]); }
    }
}

INLINE void multiply_patch(const size_t rows, const size_t vectors, const Words words,
                           const TileProduct *product, size_t first_row, size_t column, Prefetcher *ahead) {
    const float *a = product->a.data + first_row * product->a.stride;
    const float *b = product->b.data + (words == WIDENED_CODES ? column / 2 : column);
    WordSums sums[PATCH_ROWS][WIDEST_PATCH] = {0};
    for (size_t i = 0; i < product->depth;) {
        advance(ahead);
        for (size_t end = min_size(i + STEP_DEPTH, product->depth); i < end; i++) {
            add_word(rows, vectors, words, a + i, product->a.stride, b + i * product->b.stride, sums);
        }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            store_sums(words, product, first_row + row, column + v * LANES, as_floats(words, sums[row][v]));
        }
    }
}

INLINE size_t patch_vectors(size_t rows) { return rows <= 2 ? WIDEST_PATCH : PATCH_VECTORS; }

// One row of patches, `rows` high.
INLINE void multiply_rows(const size_t rows, const Words words, const TileProduct *product, size_t first_row,
                          Prefetcher *ahead) {
    size_t column = 0;
    for (size_t width = patch_vectors(rows) * LANES; column + width <= product->width; column += width) {
        multiply_patch(rows, patch_vectors(rows), words, product, first_row, column, ahead);
    }
    for (; column < product->width; column += LANES) {
        multiply_patch(rows, 1, words, product, first_row, column, ahead);
    }
}

INLINE void multiply_tile(const Words words, TileProduct product, Upcoming upcoming) {
    size_t patches =
        divide_up(product.rows, PATCH_ROWS) * divide_up(product.width, patch_vectors(product.rows) * LANES);
    Prefetcher ahead = spread(upcoming, patches * divide_up(product.depth, STEP_DEPTH));
    for (size_t row = 0; row < product.rows; row += PATCH_ROWS) {
        size_t count = min_size(PATCH_ROWS, product.rows - row);
        WITH_CONSTANT(count, PATCH_ROWS, multiply_rows, words, &product, row, &ahead);
    }
}

INLINE TileProduct scores_product(const Band *band, const Tile *keys) {
    return (TileProduct){.a = {(float *)band->queries, keys->width},
                         .b = keys->words,
                         .c = {band->scores, KEY_TILE},
                         .rows = band->rows,
                         .depth = keys->width,
                         .width = KEY_TILE,
                         .row_scales = band->query_scales,
                         .column_scales = keys->scales};
}

INLINE TileProduct values_product(const Band *band, const Tile *values, size_t depth, const float *scales) {
    return (TileProduct){.a = {band->scores, KEY_TILE},
                         .b = values->words,
                         .c = {band->sums, values->width},
                         .rows = band->rows,
                         .depth = depth,
                         .width = values->width,
                         .row_scales = scales,
                         .kept = band->kept};
}

// The scores of keys that are not transposed, which it reads in order.
INLINE void dot_tile(const Words words, const Band *band, const Tile *keys, Upcoming upcoming) {
    Prefetcher ahead = spread(upcoming, band->rows * (KEY_TILE / KEYS_AT_ONCE));
    for (size_t first = 0; first < KEY_TILE; first += LANES) {
        for (size_t row = 0; row < band->rows; row++) {
            const float *query = band->queries + row * keys->width;
            vfloat sums[LANES];
            UNROLL for (size_t key = 0; key < LANES; key += KEYS_AT_ONCE) {
                advance(&ahead);
                WordSums own[KEYS_AT_ONCE] = {0};
                for (size_t at = 0; at < keys->width; at += LANES) {
                    UNROLL for (size_t i = 0; i < KEYS_AT_ONCE; i++) {
                        vint x = load_ints(keys->words.data + (first + key + i) * keys->words.stride + at);
                        add_products(words, &own[i], load_ints(query + at), x);
                    }
                }
                UNROLL for (size_t i = 0; i < KEYS_AT_ONCE; i++) { sums[key + i] = as_floats(words, own[i]); }
            }
            vfloat scores = sums_of_lanes(sums);
            store(band->scores + row * KEY_TILE + first,
                  words == INT16_PAIRS ? scores * band->query_scales[row] * load(keys->scales + first)
                                       : scores);
        }
    }
}
