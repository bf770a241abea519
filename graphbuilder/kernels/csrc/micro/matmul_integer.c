// 4-bit and 8-bit weights, times activations that are rounded to 8 bits with one scale for each block.
//
// One dot instruction takes a vector of words, and the same four activations in every lane.
#include "matmul_integer.h"

#include "elementary.h"

enum { TILE_ROWS = 6 };

typedef enum { NIBBLES, UNPACKED_NIBBLES, BYTES } Codes;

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
        UNROLL for (size_t i = 0; i < CHUNK; i += (size_t)2 * LANES) {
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

INLINE void prepare(const bool for_nibbles, const Matrix *matrix, const float *x, size_t rows, Chunk *tile) {
    size_t inputs = matrix->header.inputs, size = for_nibbles ? CHUNK : matrix->header.block_inputs;
    for (size_t row = 0; row < rows; row++) {
        for (size_t first = 0; first < inputs; first += size) {
            vfloat copy[MAX_BLOCK / LANES];
            const float *block = block_of_row(&matrix->header, x + row * inputs, first, copy);
            quantize(for_nibbles, block, size, tile + first / CHUNK * rows + row, rows);
        }
    }
}

// The codes that go with the activations' word number `word` of a chunk.
INLINE vint load_codes(const Codes codes, const uint8_t *words, size_t word) {
    if (codes != NIBBLES) {
        return load_ints(words + word * WORDS_BYTES);
    }
    vint both = load_ints(words + word % (CHUNK_WORDS / 2) * WORDS_BYTES);
    return (word < CHUNK_WORDS / 2 ? both : both >> 4) & 0x0F0F0F0F;
}

void unpack_int4(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked) {
    size_t head = matrix->scale_bytes;
    for (size_t block = 0; block < matrix->blocks; block++, blocks += matrix->block_bytes) {
        prefetch(blocks, (size_t)STREAMS * PREFETCH_BYTES, HALVES_BYTES + CHUNK_WORDS / 2 * WORDS_BYTES);
        for (size_t at = 0; at < head; at += HALVES_BYTES, unpacked += HALVES_BYTES) {
            memcpy(unpacked, blocks + at, HALVES_BYTES);
        }
        UNROLL for (size_t word = 0; word < CHUNK_WORDS; word++) {
            UNROLL for (size_t at = 0; at < WORDS_BYTES; at += sizeof(vint), unpacked += sizeof(vint)) {
                store(unpacked, (vfloat)load_codes(NIBBLES, blocks + head + at, word));
            }
        }
    }
}

// How many of these rows are multiplied in pairs, on Arm's matrix instruction.
INLINE size_t paired_rows(const size_t rows) {
#ifdef ISA_NEON_I8MM
    return rows / 2 * 2;
#else
    return 0;
#endif
}

// Adds a chunk to the paired rows' sums. If it is a block's last, the sums then go back to their own rows.
INLINE void dot_pairs(const Codes codes, const size_t rows, Strip strip, const uint8_t *words,
                      const Chunk *chunks, bool is_last, vint dots[TILE_ROWS][STRIP_VECTORS]) {
#ifdef ISA_NEON_I8MM
    const int32_t centring = codes == BYTES ? (int32_t)0x80808080 : 0;
    UNROLL for (size_t word = 0; word < CHUNK_WORDS; word += 2) {
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
            const uint8_t *own = words + vector_offset(strip, v, sizeof(uint32_t));
            UNROLL for (size_t row = 0; row < paired_rows(rows); row += 2) {
                dot_squares(&dots[row][v], &dots[row + 1][v], chunks[row].codes + 4 * word,
                            chunks[row + 1].codes + 4 * word, load_codes(codes, own, word) ^ centring,
                            load_codes(codes, own, word + 1) ^ centring);
                if (is_last && word + 2 == CHUNK_WORDS) {
                    squares_to_rows(&dots[row][v], &dots[row + 1][v]);
                }
            }
        }
    }
#endif
}

INLINE void dot_chunk(const Codes codes, const size_t rows, Strip strip, const uint8_t *words,
                      const Chunk *chunks, vint dots[TILE_ROWS][STRIP_VECTORS]) {
    UNROLL for (size_t step = 0; step < CHUNK_WORDS; step++) {
        // Both nibbles of a byte are used before the next is loaded.
        size_t word = codes == NIBBLES ? step / 2 + step % 2 * (CHUNK_WORDS / 2) : step;
        vint weights[STRIP_VECTORS];
        UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
            weights[v] = load_codes(codes, words + vector_offset(strip, v, sizeof(uint32_t)), word);
        }
        UNROLL for (size_t row = paired_rows(rows); row < rows; row++) {
            vint activations = splat_word(chunks[row].codes + 4 * word);
            UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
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
    size_t chunks = codes == BYTES ? matrix->header.block_inputs / CHUNK : 1, head = matrix->scale_bytes;
    return (BlockShape){chunks, head, head + chunks * CHUNK_WORDS / (codes == NIBBLES ? 2 : 1) * WORDS_BYTES};
}

INLINE void add_block(const Codes codes, const size_t rows, const bool prefetches, BlockShape shape,
                      Strip strip, size_t index, const Chunk *chunks, StripSums *sums) {
    const uint8_t *block = strip.blocks + index * shape.bytes;
    vint dots[TILE_ROWS][STRIP_VECTORS] = {0};
    for (size_t chunk = 0; chunk < shape.chunks; chunk++) {
        const uint8_t *words = block + shape.scale_bytes + chunk * CHUNK_WORDS * WORDS_BYTES;
        if (prefetches) {
            prefetch_strip(strip, words,
                           CHUNK_WORDS / (codes == NIBBLES ? 2 : 1) * WORDS_BYTES + HALVES_BYTES);
        }
        dot_pairs(codes, rows, strip, words, chunks + chunk * rows, chunk + 1 == shape.chunks, dots);
        dot_chunk(codes, rows, strip, words, chunks + chunk * rows, dots);
    }
    UNROLL for (size_t v = 0; v < STRIP_VECTORS; v++) {
        const uint8_t *halves = block + vector_offset(strip, v, sizeof(uint16_t));
        vfloat scales = load_float16(halves);
        UNROLL for (size_t row = 0; row < rows; row++) {
            vint totals = codes == BYTES ? dots[row][v] : total_of_nibbles(dots[row][v]);
            sums->rows[row][v] = add_dots(sums->rows[row][v], totals, &chunks[row], scales);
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
    StripSums own[MAX_STRIPS];
    for (size_t i = 0; i < count_strips(panels); i++) {
        clear_sums(rows, &own[i]);
    }
    for (size_t block = 0; block < matrix->blocks; block++, chunks += shape.chunks * rows) {
        for (size_t i = 0; i < count_strips(panels); i++) {
            add_block(codes, rows, true, shape, strip_at(panels, i, sums), block, chunks, &own[i]);
        }
    }
    for (size_t i = 0; i < count_strips(panels); i++) {
        store_sums(rows, &own[i], strip_at(panels, i, sums), 0);
    }
}

// A whole tile and one strip, whose sums can stay in registers. It adds in the same order as
// multiply_streams.
INLINE void multiply_tile(const Codes codes, const Matrix *matrix, Strip strip, const Chunk *chunks) {
    BlockShape shape = block_shape(codes, matrix);
    StripSums own;
    clear_sums(TILE_ROWS, &own);
    for (size_t block = 0; block < matrix->blocks; block++) {
        add_block(codes, TILE_ROWS, false, shape, strip, block, chunks + block * shape.chunks * TILE_ROWS,
                  &own);
    }
    store_sums(TILE_ROWS, &own, strip, 0);
}

INLINE void multiply(const Codes codes, const Matrix *matrix, Panels panels, const Chunk *chunks, size_t rows,
                     Sums *sums) {
    if (codes == NIBBLES || rows < TILE_ROWS || panels.count > STRIP_PANELS) {
        WITH_CONSTANT(rows, TILE_ROWS, multiply_streams, codes, matrix, panels, chunks, sums);
        return;
    }
    for (size_t i = 0; i < count_strips(panels); i++) {
        multiply_tile(codes, matrix, strip_at(panels, i, sums), chunks);
    }
}

void prepare_for_int4(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    prepare(true, matrix, x, rows, tile);
}

void prepare_for_int8(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    prepare(false, matrix, x, rows, tile);
}

static void multiply_int4(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    multiply(NIBBLES, matrix, panels, tile, rows, sums);
}

static void multiply_unpacked(const Matrix *matrix, Panels panels, const void *tile, size_t rows,
                              Sums *sums) {
    multiply(UNPACKED_NIBBLES, matrix, panels, tile, rows, sums);
}

static void multiply_int8(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    multiply(BYTES, matrix, panels, tile, rows, sums);
}

const MatmulKernel FOR_ISA(int4_matmul) = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = STRIP_PANELS,
    .prepared_inputs = CHUNK,
    .prepared_bytes = sizeof(Chunk),
    .prepare = prepare_for_int4,
    .multiply = multiply_int4,
    .unpacked_bytes = UNPACKED_CHUNK_BYTES,
    .unpack = unpack_int4,
    .multiply_unpacked = multiply_unpacked,
};

const MatmulKernel FOR_ISA(int8_matmul) = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = STRIP_PANELS,
    .prepared_inputs = CHUNK,
    .prepared_bytes = sizeof(Chunk),
    .prepare = prepare_for_int8,
    .multiply = multiply_int8,
};
