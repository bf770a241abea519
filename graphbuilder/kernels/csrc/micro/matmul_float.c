// Float weights times float activations. bf16 and fp16 ones are widened as they are loaded.
//
// A tile of activations is cut into the weights' blocks: | FLOAT_BLOCK of row 0 | FLOAT_BLOCK of row 1 | ...
#include "strips.h"

enum {
    TILE_ROWS = REGISTERS == 32 ? 12 : 6,
    // The most rows that the template for part of a tile takes at once.
    STREAM_ROWS = 6,
};

static void prepare(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    size_t inputs = matrix->header.inputs;
    float *to = tile;
    for (size_t first = 0; first < inputs; first += FLOAT_BLOCK) {
        for (size_t row = 0; row < rows; row++, to += FLOAT_BLOCK) {
            if (first + FLOAT_BLOCK <= inputs) {
                memcpy(to, x + row * inputs + first, sizeof(float[FLOAT_BLOCK]));
            } else {
                memset(to, 0, sizeof(float[FLOAT_BLOCK]));
                memcpy(to, x + row * inputs + first, (inputs - first) * sizeof(float));
            }
        }
    }
}

// Adds `count` blocks from `first` on. Each block's activations are `stride` floats after the last one's.
INLINE void add_blocks(const size_t rows, const Format format, Strip strip, size_t first, size_t count,
                       const float *x, size_t stride, StripSums *sums) {
    const size_t weight_bytes = format == FLOAT32_WEIGHTS ? sizeof(float) : sizeof(uint16_t);
    const uint8_t *weights = strip.blocks + first * FLOAT_BLOCK * PANEL * weight_bytes;
    vfloat local[TILE_ROWS][STRIP_VECTORS];
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) { local[row][v] = sums->rows[row][v]; }
    }
    for (size_t block = 0; block < count; block++, x += stride) {
        _Pragma("GCC unroll 2") for (size_t i = 0; i < FLOAT_BLOCK; i++, weights += PANEL * weight_bytes) {
            prefetch_strip(strip, weights, 1);
            vfloat widened[STRIP_VECTORS];
            UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
                const uint8_t *own = weights + vector_offset(strip, v, weight_bytes);
                widened[v] = format == BFLOAT16_WEIGHTS  ? load_bfloat16(own)
                             : format == FLOAT16_WEIGHTS ? load_float16(own)
                                                         : load(own);
            }
            UNROLL for (size_t row = 0; row < rows; row++) {
                UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
                    local[row][v] = multiply_add(splat(x[row * FLOAT_BLOCK + i]), widened[v], local[row][v]);
                }
            }
        }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) { sums->rows[row][v] = local[row][v]; }
    }
}

// `rows` rows from `first_row` on, of a tile that has `tile_rows`.
INLINE void multiply_streams(const size_t rows, const Format format, const Matrix *matrix, Panels panels,
                             const float *tile, size_t first_row, size_t tile_rows, Sums *sums) {
    StripSums own[MAX_STRIPS];
    for (size_t i = 0; i < count_strips(panels); i++) {
        clear_sums(rows, &own[i]);
    }
    for (size_t block = 0; block < matrix->blocks; block++) {
        const float *x = tile + (block * tile_rows + first_row) * FLOAT_BLOCK;
        for (size_t i = 0; i < count_strips(panels); i++) {
            add_blocks(rows, format, strip_at(panels, i, sums), block, 1, x, 0, &own[i]);
        }
    }
    for (size_t i = 0; i < count_strips(panels); i++) {
        store_sums(rows, &own[i], strip_at(panels, i, sums), first_row);
    }
}

INLINE void multiply(const Format format, const Matrix *matrix, Panels panels, const float *tile, size_t rows,
                     Sums *sums) {
    if (rows == TILE_ROWS && panels.count <= STRIP_PANELS) {
        for (size_t i = 0; i < count_strips(panels); i++) {
            StripSums own;
            clear_sums(TILE_ROWS, &own);
            add_blocks(TILE_ROWS, format, strip_at(panels, i, sums), 0, matrix->blocks, tile,
                       rows * FLOAT_BLOCK, &own);
            store_sums(TILE_ROWS, &own, strip_at(panels, i, sums), 0);
        }
        return;
    }
    for (size_t first = 0; first < rows; first += STREAM_ROWS) {
        size_t count = min_size(STREAM_ROWS, rows - first);
        WITH_CONSTANT(count, STREAM_ROWS, multiply_streams, format, matrix, panels, tile, first, rows, sums);
    }
}

static void multiply_bfloat16(const Matrix *matrix, Panels panels, const void *tile, size_t rows,
                              Sums *sums) {
    multiply(BFLOAT16_WEIGHTS, matrix, panels, tile, rows, sums);
}

static void multiply_float16(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    multiply(FLOAT16_WEIGHTS, matrix, panels, tile, rows, sums);
}

static void multiply_float32(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    multiply(FLOAT32_WEIGHTS, matrix, panels, tile, rows, sums);
}

#define FLOAT_MATMUL(function) \
    {.tile_rows = TILE_ROWS, \
     .panels_at_once = STRIP_PANELS, \
     .prepared_inputs = 1, \
     .prepared_bytes = sizeof(float), \
     .prepare = prepare, \
     .multiply = (function)}

const MatmulKernel FOR_ISA(bfloat16_matmul) = FLOAT_MATMUL(multiply_bfloat16);
const MatmulKernel FOR_ISA(float16_matmul) = FLOAT_MATMUL(multiply_float16);
const MatmulKernel FOR_ISA(float32_matmul) = FLOAT_MATMUL(multiply_float32);
