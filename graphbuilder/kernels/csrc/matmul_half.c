// bf16 and fp16 weights, widened as they are loaded, times float activations.
//
//   block    | weight[PANEL] of input 0 | weight[PANEL] of input 1 | ... BLOCK times
//
// A tile of activations is cut into the same blocks: | BLOCK of row 0 | BLOCK of row 1 | ... for each block.
#include "matmul.h"

enum {
    TILE_ROWS = REGISTERS == 32 ? 12 : 6,
    // The most rows that the template for part of a tile takes at once.
    STREAM_ROWS = 6,
    BLOCK = 16,
    BLOCK_BYTES = sizeof(uint16_t[BLOCK][PANEL]),
};

static bool measure(Matrix *matrix) {
    matrix->block_bytes = BLOCK_BYTES;
    matrix->row_bytes = matrix->blocks * sizeof(float[BLOCK]);
    return matrix->header.block_inputs == BLOCK;
}

static void prepare(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    size_t inputs = matrix->header.inputs;
    float *to = tile;
    for (size_t first = 0; first < inputs; first += BLOCK) {
        for (size_t row = 0; row < rows; row++, to += BLOCK) {
            if (first + BLOCK <= inputs) {
                memcpy(to, x + row * inputs + first, sizeof(float[BLOCK]));
            } else {
                memset(to, 0, sizeof(float[BLOCK]));
                memcpy(to, x + row * inputs + first, (inputs - first) * sizeof(float));
            }
        }
    }
}

// Adds `blocks` blocks to `sums`. Each block's activations are `stride` floats after the last one's.
INLINE void add_blocks(const size_t rows, const Format format, const uint8_t *weights, size_t blocks,
                       const float *x, size_t stride, vfloat sums[][PANEL_VECTORS]) {
    vfloat local[TILE_ROWS][PANEL_VECTORS];
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) { local[row][v] = sums[row][v]; }
    }
    for (size_t block = 0; block < blocks; block++, x += stride) {
        _Pragma("GCC unroll 2") for (size_t i = 0; i < BLOCK; i++) {
            prefetch(weights, PREFETCH_BYTES, 1);
            vfloat widened[PANEL_VECTORS];
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++, weights += sizeof(uint16_t[LANES])) {
                widened[v] = format == BFLOAT16_WEIGHTS ? load_bfloat16(weights) : load_float16(weights);
            }
            UNROLL for (size_t row = 0; row < rows; row++) {
                UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
                    local[row][v] = multiply_add(splat(x[row * BLOCK + i]), widened[v], local[row][v]);
                }
            }
        }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) { sums[row][v] = local[row][v]; }
    }
}

// `rows` rows from `first_row` on, of a tile that has `tile_rows`.
INLINE void multiply_streams(const size_t rows, const Format format, const Matrix *matrix, Panels panels,
                             const float *tile, size_t first_row, size_t tile_rows, Sums *sums) {
    for (size_t block = 0; block < matrix->blocks; block++) {
        const float *x = tile + (block * tile_rows + first_row) * BLOCK;
        for (size_t i = 0; i < panels.count; i++) {
            const uint8_t *weights = panels.blocks + i * panels.stride + block * BLOCK_BYTES;
            add_blocks(rows, format, weights, 1, x, 0, sums[i].rows + first_row);
        }
    }
}

INLINE void multiply_format(const Format format, const Matrix *matrix, Panels panels, const float *tile,
                            size_t rows, Sums *sums) {
    for (size_t i = 0; i < panels.count; i++) {
        memset(sums[i].rows, 0, rows * sizeof sums[i].rows[0]);
    }
    if (rows == TILE_ROWS && panels.count == 1) {
        add_blocks(TILE_ROWS, format, panels.blocks, matrix->blocks, tile, rows * BLOCK, sums->rows);
        return;
    }
    for (size_t first = 0; first < rows; first += STREAM_ROWS) {
        size_t count = min_size(STREAM_ROWS, rows - first);
        WITH_CONSTANT(count, STREAM_ROWS, multiply_streams, format, matrix, panels, tile, first, rows, sums);
    }
}

static void multiply(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    if (matrix->header.format == BFLOAT16_WEIGHTS) {
        multiply_format(BFLOAT16_WEIGHTS, matrix, panels, tile, rows, sums);
    } else {
        multiply_format(FLOAT16_WEIGHTS, matrix, panels, tile, rows, sums);
    }
}

const MatmulKernel half_kernel = {TILE_ROWS, measure, prepare, multiply};
