// Products of many rows on Intel's tile unit, from the panels that every other kernel reads.
//
// A step multiplies two tiles of rows by two panels. Integer weights give exactly the sums of
// matmul_integer.c. For bf16 weights, each activation is the sum of three bf16 terms, so nothing is rounded.
#include "matmul_integer.h"

#ifdef ISA_AMX
#include "amx.h"

enum {
    TILE_ROWS = 2 * AMX_ROWS,
    PANELS = 2,
    // The inputs of a step in bf16, and the bytes of a tile.
    STEP_INPUTS = AMX_BYTES / 2,
    TILE_BYTES = AMX_ROWS * AMX_BYTES,
    TERMS = 3,
};

typedef struct {
    vint panels[PANELS][TILE_ROWS];
} Dots;

// How far the second panel is from the first. Where there is none, the first is read twice.
static size_t second_panel(Panels panels) { return panels.count > 1 ? panels.stride : 0; }

static void dot_block(const uint8_t *words, size_t apart, const Chunk *chunks, size_t count, size_t rows) {
    clear_sum_tiles();
    for (size_t chunk = 0; chunk < count; chunk++, words += (size_t)CHUNK_WORDS * WORDS_BYTES) {
        _tile_loadd(4, chunks + chunk * rows, sizeof(Chunk));
        _tile_loadd(6, words, WORDS_BYTES);
        _tile_loadd(5, chunks + chunk * rows + AMX_ROWS, sizeof(Chunk));
        _tile_loadd(7, words + apart, WORDS_BYTES);
        MULTIPLY_TILES(_tile_dpbsud);
    }
}

static void add_block(const Matrix *matrix, const uint8_t *block, const vint *dots, const Chunk *chunks,
                      size_t rows, Sums *sums) {
    vfloat scales = load_float16(block);
    for (size_t row = 0; row < rows; row++) {
        store(sums->rows[row], add_dots(load(sums->rows[row]), dots[row], &chunks[row], scales));
    }
    for (size_t row = 0; row < rows && matrix->header.has_zero_points; row++) {
        vfloat offsets = load_float16(block + HALVES_BYTES) * scales;
        store(sums->rows[row], multiply_add(offsets, splat(chunks[row].sum), load(sums->rows[row])));
    }
}

// For codes of a byte each. The vector unit scales one block's dots while the tile unit makes the next.
static void multiply_codes(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    static const TileShapes shapes = TILES_OF_DEPTH(CHUNK_WORDS);
    size_t count = matrix->header.block_inputs / CHUNK, apart = second_panel(panels);
    size_t block_bytes = matrix->scale_bytes + count * CHUNK_WORDS * WORDS_BYTES;
    const uint8_t *block = panels.blocks;
    const Chunk *chunks = tile;
    Dots dots;
    memset(sums, 0, PANELS * sizeof(Sums));
    start_tiles(&shapes);
    dot_block(block + matrix->scale_bytes, apart, chunks, count, rows);
    for (size_t left = matrix->blocks; left > 0; left--, block += block_bytes, chunks += count * rows) {
        store_sum_tiles(dots.panels[0], dots.panels[1]);
        if (left > 1) {
            dot_block(block + block_bytes + matrix->scale_bytes, apart, chunks + count * rows, count, rows);
        }
        for (size_t i = 0; i < panels.count; i++) {
            add_block(matrix, block + i * apart, dots.panels[i], chunks, rows, &sums[i]);
        }
    }
    _tile_release();
}

// The tile is | term 0 of each row | term 1 of each row | term 2 of each row | for each step.
static void split_into_terms(const Matrix *matrix, const float *x, size_t rows, void *tile) {
    size_t inputs = matrix->header.inputs;
    for (size_t step = 0, steps = count_steps(matrix); step < steps; step++) {
        for (size_t row = 0; row < TILE_ROWS; row++) {
            vfloat own[2] = {0};
            size_t first = step * STEP_INPUTS;
            if (row < rows && first + STEP_INPUTS <= inputs) {
                memcpy(own, x + row * inputs + first, sizeof own);
            } else if (row < rows) {
                memcpy(own, x + row * inputs + first, (inputs - first) * sizeof(float));
            }
            vfloat even = even_lanes(own[0], own[1]), odd = odd_lanes(own[0], own[1]);
            UNROLL for (size_t term = 0; term < TERMS; term++) {
                store((vfloat *)tile + (step * TERMS + term) * TILE_ROWS + row,
                      pair_up((vint)even >> 16, (vint)odd >> 16));
                even -= (vfloat)((vint)even & ~UINT16_MAX);
                odd -= (vfloat)((vint)odd & ~UINT16_MAX);
            }
        }
    }
}

// Makes words of the weights of every two inputs.
static void pair_weights(const Matrix *matrix, const uint8_t *blocks, uint8_t *unpacked) {
    size_t pairs = matrix->blocks * FLOAT_BLOCK / 2;
    for (size_t pair = 0; pair < pairs; pair++, blocks += WORDS_BYTES, unpacked += WORDS_BYTES) {
        prefetch(blocks, (size_t)STREAMS * PREFETCH_BYTES, WORDS_BYTES);
        store(unpacked, pair_up(load_int16(blocks), load_int16(blocks + HALVES_BYTES)));
    }
    memset(unpacked, 0, (round_up(pairs, AMX_ROWS) - pairs) * WORDS_BYTES);
}

static void multiply_terms(const Matrix *matrix, Panels panels, const void *tile, size_t rows, Sums *sums) {
    static const TileShapes shapes = TILES_OF_DEPTH(AMX_ROWS);
    const uint8_t *terms = tile, *words = panels.blocks;
    start_tiles(&shapes);
    clear_sum_tiles();
    for (size_t left = count_steps(matrix); left > 0; left--, words += TILE_BYTES) {
        _tile_loadd(6, words, WORDS_BYTES);
        _tile_loadd(7, words + second_panel(panels), WORDS_BYTES);
        UNROLL for (size_t term = 0; term < TERMS; term++, terms += (size_t)2 * TILE_BYTES) {
            _tile_loadd(4, terms, AMX_BYTES);
            _tile_loadd(5, terms + TILE_BYTES, AMX_BYTES);
            MULTIPLY_TILES(_tile_dpbf16ps);
        }
    }
    store_sum_tiles(&sums[0], &sums[1]);
    _tile_release();
}

const MatmulKernel int4_on_tiles = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = PANELS,
    .prepared_inputs = CHUNK,
    .prepared_bytes = sizeof(Chunk),
    .prepare = prepare_for_int4,
    .unpacked_bytes = UNPACKED_CHUNK_BYTES,
    .unpack = unpack_int4,
    .multiply_unpacked = multiply_codes,
};

const MatmulKernel int8_on_tiles = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = PANELS,
    .prepared_inputs = CHUNK,
    .prepared_bytes = sizeof(Chunk),
    .prepare = prepare_for_int8,
    .multiply = multiply_codes,
};

const MatmulKernel bfloat16_on_tiles = {
    .tile_rows = TILE_ROWS,
    .panels_at_once = PANELS,
    .prepared_inputs = STEP_INPUTS,
    .prepared_bytes = (size_t)TERMS * AMX_BYTES,
    .prepare = split_into_terms,
    .unpacked_bytes = TILE_BYTES,
    .unpack = pair_weights,
    .multiply_unpacked = multiply_terms,
};

#endif
