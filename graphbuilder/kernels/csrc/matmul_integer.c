// 4-bit and 8-bit weights, times activations that are rounded to 8 bits with one scale for each block.
//
//   block    | scale[PANEL] | offset[PANEL] | word[PANEL] | word[PANEL] | ...
//
// The scales and offsets are fp16, and only a matrix with zero points has offsets.
//
// A word is four bytes of one output's codes, in the order of MatMulNBits: four inputs at 8 bits, or eight at
// 4 bits, with the even ones in the low nibbles. A weight is (code - middle + offset) * scale, where the
// middle code is 8 or 128. So one dot instruction takes a vector of words and the same four activations in
// every lane.
#include "elementary.h"
#include "matmul.h"

enum {
    TILE_ROWS = REGISTERS == 32 ? 6 : 4,
    CHUNK = 32,
    CHUNK_WORDS = CHUNK / 4,
    MAX_BLOCK = 256,
    HADAMARD = 64,
    HALVES_BYTES = sizeof(uint16_t[PANEL]),
    WORDS_BYTES = sizeof(uint32_t[PANEL]),
};

// CHUNK activations of one row. In a tile, the rows' chunks alternate. Only a block's first has its numbers.
typedef struct {
    // For 4-bit weights, the even inputs and then the odd ones.
    int8_t codes[CHUNK];
    float scale;
    // The sum of the block's rounded activations, and what the weights' middle code makes of that.
    float sum, correction;
} Chunk;

typedef enum { NIBBLES, UNPACKED_NIBBLES, BYTES } Codes;

static size_t scale_bytes(const Matrix *matrix) {
    return HALVES_BYTES * (matrix->header.has_zero_points ? 2UL : 1);
}

static bool measure(Matrix *matrix) {
    size_t block = matrix->header.block_inputs;
    bool is_int4 = matrix->header.format == INT4_WEIGHTS;
    matrix->block_bytes = scale_bytes(matrix) + block / (is_int4 ? 8 : 4) * WORDS_BYTES;
    matrix->row_bytes = matrix->blocks * (block / CHUNK) * sizeof(Chunk);
    return block % (matrix->header.is_rotated ? HADAMARD : CHUNK) == 0 &&
           block <= (is_int4 ? CHUNK : MAX_BLOCK);
}

// The fast Walsh-Hadamard transform of HADAMARD numbers, scaled to keep their length.
INLINE void rotate(vfloat x[HADAMARD / LANES]) {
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

// Rounds one block. Its chunks are `stride` apart. NaN or infinity makes the sum NaN, and so every output.
INLINE void quantize(const bool for_nibbles, const float *x, size_t size, Chunk *chunks, size_t stride) {
    vfloat peaks = splat(1e-30f), sums = splat(0);
    for (size_t i = 0; i < size; i += LANES) {
        peaks = maximum(absolute(load(x + i)), peaks);
    }
    float peak = max_of_lanes(peaks), scale = peak * (1.0f / INT8_MAX);
    vfloat inverse = splat(INT8_MAX / peak);
    for (size_t chunk = 0; chunk < size / CHUNK; chunk++, x += CHUNK) {
        int8_t *codes = chunks[chunk * stride].codes;
        UNROLL for (size_t i = 0; i < CHUNK; i += 2UL * LANES) {
            vfloat a = multiply_add(load(x + i), inverse, splat(ROUNDER));
            vfloat b = multiply_add(load(x + i + LANES), inverse, splat(ROUNDER));
            sums += (a - ROUNDER) + (b - ROUNDER);
            store_low_bytes(codes + (for_nibbles ? i / 2 : i), (vint)(for_nibbles ? even_lanes(a, b) : a));
            store_low_bytes(codes + (for_nibbles ? (CHUNK + i) / 2 : i + LANES),
                            (vint)(for_nibbles ? odd_lanes(a, b) : b));
        }
    }
    chunks->scale = scale;
    chunks->sum = sum_of_lanes(sums) * scale;
    chunks->correction = chunks->sum * (float)(for_nibbles ? -8 : BYTE_ZERO - 128);
}

static void prepare(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    size_t inputs = matrix->header.inputs, size = matrix->header.block_inputs;
    for (size_t row = 0; row < rows; row++) {
        for (size_t first = 0; first < inputs; first += size) {
            const float *block = x + row * inputs + first;
            vfloat copy[MAX_BLOCK / LANES];
            if (first + size > inputs || matrix->header.is_rotated) {
                memset(copy, 0, size * sizeof(float));
                block = memcpy(copy, block, min_size(size, inputs - first) * sizeof(float));
            }
            for (size_t i = 0; matrix->header.is_rotated && i < size; i += HADAMARD) {
                rotate(copy + i / LANES);
            }
            Chunk *chunks = (Chunk *)tile + first / CHUNK * rows + row;
            if (matrix->header.format == INT4_WEIGHTS) {
                quantize(true, block, CHUNK, chunks, rows);
            } else {
                quantize(false, block, size, chunks, rows);
            }
        }
    }
}

// Vector `v` of the codes that go with the activations' word number `word` of a chunk.
INLINE vint load_codes(const Codes codes, const uint8_t *words, size_t word, size_t v) {
    if (codes != NIBBLES) {
        return load_ints(words + word * WORDS_BYTES + v * sizeof(vint));
    }
    vint both = load_ints(words + word % (CHUNK_WORDS / 2) * WORDS_BYTES + v * sizeof(vint));
    return (word < CHUNK_WORDS / 2 ? both : both >> 4) & 0x0F0F0F0F;
}

void unpack_int4(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked) {
    size_t head = scale_bytes(matrix);
    for (size_t block = 0; block < matrix->blocks; block++, blocks += matrix->block_bytes) {
        prefetch(blocks, (size_t)STREAMS * PREFETCH_BYTES, HALVES_BYTES + CHUNK_WORDS / 2 * WORDS_BYTES);
        for (size_t at = 0; at < head; at += sizeof(vfloat), unpacked += sizeof(vfloat)) {
            store(unpacked, load(blocks + at));
        }
        UNROLL for (size_t word = 0; word < CHUNK_WORDS; word++) {
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++, unpacked += sizeof(vint)) {
                store(unpacked, (vfloat)load_codes(NIBBLES, blocks + head, word, v));
            }
        }
    }
}

INLINE void dot_chunk(const Codes codes, const size_t rows, const uint8_t *words, const Chunk *chunks,
                      vint dots[TILE_ROWS][PANEL_VECTORS]) {
    UNROLL for (size_t step = 0; step < CHUNK_WORDS; step++) {
        // Both nibbles of a byte are used before the next is loaded.
        size_t word = codes == NIBBLES ? step / 2 + step % 2 * (CHUNK_WORDS / 2) : step;
        vint weights[PANEL_VECTORS];
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) { weights[v] = load_codes(codes, words, word, v); }
        UNROLL for (size_t row = 0; row < rows; row++) {
            vint activations = splat_word(chunks[row].codes + 4 * word);
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
                dots[row][v] = codes == BYTES ? dot_bytes(dots[row][v], weights[v], activations)
                                              : dot_nibbles(dots[row][v], weights[v], activations);
            }
        }
    }
}

// What is the same for every block of a matrix.
typedef struct {
    size_t chunks, scale_bytes, bytes;
} BlockShape;

INLINE BlockShape block_shape(const Codes codes, const Matrix *matrix) {
    size_t chunks = codes == BYTES ? matrix->header.block_inputs / CHUNK : 1, head = scale_bytes(matrix);
    return (BlockShape){chunks, head, head + chunks * CHUNK_WORDS / (codes == NIBBLES ? 2 : 1) * WORDS_BYTES};
}

INLINE void add_block(const Codes codes, const size_t rows, const bool prefetches, BlockShape shape,
                      const uint8_t *block, const Chunk *chunks, Sums *sums) {
    vint dots[TILE_ROWS][PANEL_VECTORS] = {0};
    for (size_t chunk = 0; chunk < shape.chunks; chunk++) {
        const uint8_t *words = block + shape.scale_bytes + chunk * CHUNK_WORDS * WORDS_BYTES;
        if (prefetches) {
            prefetch(words, PREFETCH_BYTES,
                     CHUNK_WORDS / (codes == NIBBLES ? 2 : 1) * WORDS_BYTES + HALVES_BYTES);
        }
        dot_chunk(codes, rows, words, chunks + chunk * rows, dots);
    }
    UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
        const uint8_t *halves = block + v * sizeof(uint16_t[LANES]);
        vfloat scales = load_float16(halves);
        UNROLL for (size_t row = 0; row < rows; row++) {
            vfloat dot = to_floats(codes == BYTES ? dots[row][v] : total_of_nibbles(dots[row][v]));
            dot = multiply_add(dot, splat(chunks[row].scale), splat(chunks[row].correction));
            sums->rows[row][v] = multiply_add(dot, scales, sums->rows[row][v]);
        }
        if (shape.scale_bytes > HALVES_BYTES) {
            vfloat offsets = load_float16(halves + HALVES_BYTES) * scales;
            UNROLL for (size_t row = 0; row < rows; row++) {
                sums->rows[row][v] = multiply_add(offsets, splat(chunks[row].sum), sums->rows[row][v]);
            }
        }
    }
}

INLINE void multiply_streams(const size_t rows, const Codes codes, const Matrix *matrix, Panels panels,
                             const Chunk *chunks, Sums *sums) {
    BlockShape shape = block_shape(codes, matrix);
    for (size_t i = 0; i < panels.count; i++) {
        memset(sums[i].rows, 0, rows * sizeof sums[i].rows[0]);
    }
    for (size_t block = 0; block < matrix->blocks; block++, chunks += shape.chunks * rows) {
        for (size_t i = 0; i < panels.count; i++) {
            const uint8_t *weights = panels.blocks + i * panels.stride + block * shape.bytes;
            add_block(codes, rows, true, shape, weights, chunks, &sums[i]);
        }
    }
}

// A whole tile and one panel, whose sums can stay in registers. It adds in the same order as
// multiply_streams.
INLINE void multiply_tile(const Codes codes, const Matrix *matrix, const uint8_t *weights,
                          const Chunk *chunks, Sums *sums) {
    BlockShape shape = block_shape(codes, matrix);
    Sums local;
    UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) { local.rows[row][v] = splat(0); }
    }
    for (size_t block = 0; block < matrix->blocks; block++) {
        add_block(codes, TILE_ROWS, false, shape, weights + block * shape.bytes,
                  chunks + block * shape.chunks * TILE_ROWS, &local);
    }
    UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) { sums->rows[row][v] = local.rows[row][v]; }
    }
}

INLINE void multiply_codes(const Codes codes, const Matrix *matrix, Panels panels, const Chunk *chunks,
                           size_t rows, Sums *sums) {
    if (codes != NIBBLES && rows == TILE_ROWS && panels.count == 1) {
        multiply_tile(codes, matrix, panels.blocks, chunks, sums);
        return;
    }
    WITH_CONSTANT(rows, TILE_ROWS, multiply_streams, codes, matrix, panels, chunks, sums);
}

static void multiply(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    if (matrix->header.format == INT8_WEIGHTS) {
        multiply_codes(BYTES, matrix, panels, tile, rows, sums);
    } else if (panels.is_unpacked) {
        multiply_codes(UNPACKED_NIBBLES, matrix, panels, tile, rows, sums);
    } else {
        multiply_codes(NIBBLES, matrix, panels, tile, rows, sums);
    }
}

const MatmulKernel integer_kernel = {TILE_ROWS, measure, prepare, multiply};
