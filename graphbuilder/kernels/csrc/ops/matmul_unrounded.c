// Integer weights, widened as they are loaded, times float activations. `verify` runs a packed graph so.
//
// A tile of activations is always TILE_ROWS high: | input 0 of each row | input 1 of each row | ...
#include "strips.h"

enum { TILE_ROWS = 4 };

static void prepare(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    size_t inputs = matrix->header.inputs, size = matrix->header.block_inputs;
    float *to = memset(tile, 0, TILE_ROWS * row_bytes(matrix));
    for (size_t row = 0; row < rows; row++) {
        for (size_t first = 0; first < inputs; first += size) {
            vfloat copy[MAX_BLOCK / LANES];
            const float *block = block_of_row(&matrix->header, x + row * inputs, first, copy);
            for (size_t i = 0; i < size; i++) {
                to[(first + i) * TILE_ROWS + row] = block[i];
            }
        }
    }
}

static void multiply_strip(const Matrix *matrix, Strip strip, const float *x) {
    int bits = (int)matrix->bits, highest = (1 << bits) - 1, middle = 1 << (bits - 1);
    StripSums sums;
    clear_sums(TILE_ROWS, &sums);
    for (size_t index = 0; index < matrix->blocks; index++) {
        const uint8_t *block = strip.blocks + index * matrix->block_bytes;
        vfloat scales[STRIP_VECTORS], bases[STRIP_VECTORS];
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
            const uint8_t *halves = block + vector_offset(strip, v, sizeof(uint16_t));
            vfloat offsets = matrix->header.has_zero_points ? load_float16(halves + HALVES_BYTES) : splat(0);
            scales[v] = load_float16(halves);
            bases[v] = (offsets - (float)middle) * scales[v];
        }
        // Each block is summed alone, or a long row would round more than `verify` allows.
        StripSums own;
        clear_sums(TILE_ROWS, &own);
        for (size_t at = matrix->scale_bytes; at < matrix->block_bytes; at += WORDS_BYTES) {
            for (int shift = 0; shift < 32; shift += bits, x += TILE_ROWS) {
                UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
                    vint words = load_ints(block + at + vector_offset(strip, v, sizeof(uint32_t)));
                    vfloat weights = multiply_add(to_floats(words >> shift & highest), scales[v], bases[v]);
                    UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
                        own.rows[row][v] = multiply_add(splat(x[row]), weights, own.rows[row][v]);
                    }
                }
            }
        }
        UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
            UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) { sums.rows[row][v] += own.rows[row][v]; }
        }
    }
    store_sums(TILE_ROWS, &sums, strip, 0);
}

static void multiply(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    for (size_t i = 0; i < count_strips(panels); i++) {
        multiply_strip(matrix, strip_at(panels, i, sums), tile);
    }
}

const MatmulKernel unrounded_matmul = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = STRIP_PANELS,
    .prepared_inputs = 1,
    .prepared_bytes = sizeof(float),
    .prepare = prepare,
    .multiply = multiply,
};
