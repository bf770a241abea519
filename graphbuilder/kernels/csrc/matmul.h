// Products with weights that packing.py has laid out in panels.
//
// A panel holds the weights of PANEL outputs side by side, so each lane of a vector works on one output and
// no sum ever crosses lanes. The layout is the same for every instruction set.
//
//   packed   | Header | panel | panel | ...            for each matrix of a stack, one after another
//   panel    | scale[PANEL] | bias[PANEL] | block | block | ...
//
// An output is the sum over its blocks, times its scale, plus its bias. The last panel and the last block are
// padded with zeros. A block of floats, and one of integer codes:
//
//   block    | weight[PANEL] of input 0 | weight[PANEL] of input 1 | ...
//   block    | scale[PANEL] | offset[PANEL] | word[PANEL] | word[PANEL] | ...
//
// A block's scales and offsets are fp16, and only a matrix with zero points has offsets. A word is four bytes
// of one output's codes, in the order of MatMulNBits: four inputs at 8 bits, or eight at 4 bits, with the
// even ones in the low nibbles. A weight is (code - middle + offset) * scale, where the middle code is 8 or
// 128.
#pragma once

#include "op.h"

enum {
    PANEL = 16,
    PANEL_HEAD_BYTES = 2 * sizeof(float[PANEL]),
    HALVES_BYTES = sizeof(uint16_t[PANEL]),
    WORDS_BYTES = sizeof(uint32_t[PANEL]),
    // The inputs in a block of floats. A block of codes has whole chunks, and rotated ones whole rotations.
    FLOAT_BLOCK = 16,
    CHUNK = 32,
    HADAMARD = 64,
    MAX_BLOCK = 256,
    MAX_TILE_ROWS = 32,
    MANY_ROWS = 32,
    // Reading several panels in turn keeps more cache misses in flight than one stream does.
    STREAMS = 4,
    PREFETCH_BYTES = 4096 / STREAMS,
    MAX_MATRICES = 4,
};

typedef enum {
    INT4_WEIGHTS,
    INT8_WEIGHTS,
    BFLOAT16_WEIGHTS,
    FLOAT16_WEIGHTS,
    FLOAT32_WEIGHTS,
    FORMAT_COUNT,
} Format;

// As in swap/fusions.py.
typedef enum { NO_ACTIVATION, RELU, SILU, GELU, TANH_GELU, ACTIVATION_COUNT } Activation;

typedef struct {
    uint32_t format, stack, outputs, inputs, block_inputs;
    uint32_t has_zero_points;
    // The weights were multiplied by a Hadamard matrix, so the activations must be too.
    uint32_t is_rotated;
    uint32_t unused[9];
} Header;

typedef struct MatmulKernel MatmulKernel;

typedef struct {
    Header header;
    const MatmulKernel *kernel;
    size_t bits, panels, blocks, block_bytes, panel_bytes;
    // The scales and offsets at the start of a block.
    size_t scale_bytes;
    const uint8_t *data;
} Matrix;

// The first block of each of `count` panels, `stride` bytes apart.
typedef struct {
    const uint8_t *blocks;
    size_t count, stride;
} Panels;

// One panel's sums for one tile of rows.
typedef struct {
    alignas(CACHE_LINE) float rows[MAX_TILE_ROWS][PANEL];
} Sums;

// Sets sums[i] to the product of a prepared tile and panel i. There is room for STREAMS sums.
typedef void Multiply(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums);

// One instruction set's arithmetic for one format. A tile is up to `tile_rows` rows of x.
struct MatmulKernel {
    size_t tile_rows, panels_at_once;
    // What `prepare` makes of so many inputs of a row.
    size_t prepared_inputs, prepared_bytes;
    // Converts a tile to the order and the type in which `multiply` reads it.
    void (*prepare)(const Matrix *matrix, const float *x, size_t rows, void *tile);
    Multiply *multiply;
    // Optional: a form of a panel that is quicker for many tiles to read, and its bytes for those inputs.
    size_t unpacked_bytes;
    void (*unpack)(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked);
    Multiply *multiply_unpacked;
};

// How many times its kernel's `prepared_inputs` a matrix has.
INLINE size_t count_steps(const Matrix *matrix) {
    return divide_up(matrix->blocks * matrix->header.block_inputs, matrix->kernel->prepared_inputs);
}

// The size of one row of activations, once prepared.
INLINE size_t row_bytes(const Matrix *matrix) { return count_steps(matrix) * matrix->kernel->prepared_bytes; }

// Integer codes times activations that stay floats.
extern const MatmulKernel unrounded_matmul;

// Reads a packed tensor's header, and fails the call unless the tensor has the size that it implies.
bool open_matrix(Call *call, const Tensor *packed, bool is_unrounded, Matrix *matrix);

// Matrix number `index` of a stack.
Matrix matrix_in_stack(const Matrix *stack, size_t index);

// y = activation(x @ weights.T + bias + row_biases) + residual, for x [rows, inputs].
typedef struct {
    Matrix matrix;
    size_t rows;
    // The last two may be NULL. The rows of `residual` and of `y` are `y_stride` apart.
    const float *x, *row_biases, *residual;
    Activation activation;
    float *y;
    size_t y_stride;
} Product;

// Computes products that do not depend on each other, with all threads at work on all of them.
void multiply_all(Call *call, const Product *products, size_t count);
