// y = x @ weights.T + bias, for weights that packing.py has laid out in panels.
//
// A panel holds the weights of PANEL outputs side by side, so each lane of a vector works on one output and
// no sum ever crosses lanes. Its inputs come in blocks, whose content depends on the format:
//
//   packed   | Header | panel | panel | ...            for each matrix of a stack, one after another
//   panel    | scale[PANEL] | bias[PANEL] | block | block | ...
//
// An output is the sum over its blocks, times its scale, plus its bias. The last panel and the last block are
// padded with zeros.
#pragma once

#include "op.h"
#include "vector.h"

enum {
    PANEL_VECTORS = 2,
    PANEL = PANEL_VECTORS * LANES,
    PANEL_HEAD_BYTES = 2 * sizeof(float[PANEL]),
    MAX_TILE_ROWS = 12,
    // Reading several panels in turn keeps more cache misses in flight than one stream does.
    STREAMS = LANES == 16 ? 2 : 4,
    PREFETCH_BYTES = 4096 / STREAMS,
    MAX_MATRICES = 4,
};

typedef enum { INT4_WEIGHTS, INT8_WEIGHTS, BFLOAT16_WEIGHTS, FLOAT16_WEIGHTS } Format;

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
    size_t panels, blocks, block_bytes, panel_bytes;
    // The size of one row of activations, once prepared.
    size_t row_bytes;
    const uint8_t *data;
} Matrix;

// The first block of each of `count` panels, `stride` bytes apart.
typedef struct {
    const uint8_t *blocks;
    size_t count, stride;
    // They are what `unpack` made of a panel.
    bool is_unpacked;
} Panels;

// One panel's sums for one tile of rows.
typedef struct {
    vfloat rows[MAX_TILE_ROWS][PANEL_VECTORS];
} Sums;

// The arithmetic for a family of formats. A tile is up to `tile_rows` rows of x.
struct MatmulKernel {
    size_t tile_rows;
    // Sets block_bytes and row_bytes. Returns false if the header's block size does not suit its format.
    bool (*measure)(Matrix *matrix);
    // Converts a tile to the order and the type in which `multiply` reads it.
    void (*prepare)(const Matrix *matrix, const float *x, size_t rows, void *tile);
    // Sets sums[i] to the product of a prepared tile and panel i.
    void (*multiply)(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums);
};

extern const MatmulKernel integer_kernel, half_kernel;

// Spreads a panel's 4-bit codes to a byte each, which pays if many tiles read it. It at most doubles in size.
void unpack_int4(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked);

// Reads a packed tensor's header, and fails the call unless the tensor has the size that it implies.
bool open_matrix(Call *call, const Tensor *packed, Matrix *matrix);

// Matrix number `index` of a stack.
Matrix matrix_in_stack(const Matrix *stack, size_t index);

// Multiplies x [rows, inputs] by each of up to MAX_MATRICES matrices. Their outputs lie side by side in y.
void matmul(Call *call, const Matrix *matrices, size_t count, const float *x, size_t rows, float *y);
