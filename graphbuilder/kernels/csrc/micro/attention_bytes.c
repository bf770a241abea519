// Attention's int16 products on a matrix unit, which multiplies only bytes. The sums are exactly those of
// attention_int16.c.
//
// A code is 256 * high + low, in signed bytes. Along a product's depth, every two vectors of words are split
// into one of their low bytes and one of their high bytes.
#include "attention_products.h"

#if defined(ISA_AMX) || defined(ISA_NEON_I8MM)

enum { SPLIT_WORDS = 2 * LANES };

static void split_bytes(float *first, float *second) {
    typedef uint16_t vhalf __attribute__((vector_size(sizeof(vint))));
    vhalf a = (vhalf)load(first), b = (vhalf)load(second);
    store(first, (vfloat)((a & UINT8_MAX) | b << 8));
    store(second, (vfloat)((a + 128) >> 8 | (b + 128) >> 8 << 8));
}

static void split_row(float *words, size_t depth) {
    for (size_t word = 0; word < depth; word += SPLIT_WORDS) {
        split_bytes(words + word, words + word + LANES);
    }
}

static void split_columns(Rows words, size_t depth, size_t width) {
    for (size_t pair = 0; pair < depth / 2; pair++) {
        float *first = words.data + first_of_pair(pair) * words.stride;
        for (size_t column = 0; column < width; column += LANES) {
            split_bytes(first + column, first + LANES * words.stride + column);
        }
    }
}

#ifdef ISA_AMX
#include "amx.h"

enum { UNIT_ROWS = AMX_ROWS };
#else
enum { UNIT_ROWS = 8 };
#endif

// For each row, the sums of the products of low bytes, of a low and a high one, and of high ones.
typedef struct {
    vint low[UNIT_ROWS], mixed[UNIT_ROWS], high[UNIT_ROWS];
} ByteSums;

#ifdef ISA_AMX

static void start_unit(void) {
    static const TileShapes shapes = TILES_OF_DEPTH(LANES);
    start_tiles(&shapes);
}

static void release_unit(void) { _tile_release(); }

INLINE void multiply_bytes(Rows a, Rows b, size_t depth, ByteSums *sums) {
    clear_sum_tiles();
    for (size_t word = 0; word < depth; word += SPLIT_WORDS) {
        _tile_loadd(4, a.data + word, a.stride * sizeof(float));
        _tile_loadd(6, b.data + word * b.stride, b.stride * sizeof(float));
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(5, a.data + word + LANES, a.stride * sizeof(float));
        _tile_dpbssd(1, 5, 6);
        _tile_loadd(7, b.data + (word + LANES) * b.stride, b.stride * sizeof(float));
        _tile_dpbssd(2, 5, 7);
        _tile_dpbssd(1, 4, 7);
    }
    tile_fence();
    _tile_stored(0, sums->low, AMX_BYTES);
    _tile_stored(2, sums->high, AMX_BYTES);
    _tile_stored(1, sums->mixed, AMX_BYTES);
    tile_fence();
}

#else

static void start_unit(void) {}
static void release_unit(void) {}

INLINE void add_squares(vint sums[UNIT_ROWS], const float *a, size_t a_stride, const float *b,
                        size_t b_stride) {
    UNROLL for (size_t row = 0; row < UNIT_ROWS; row += 2) {
        dot_squares(&sums[row], &sums[row + 1], a + row * a_stride, a + (row + 1) * a_stride, load_ints(b),
                    load_ints(b + b_stride));
    }
}

INLINE void multiply_bytes(Rows a, Rows b, size_t depth, ByteSums *sums) {
    ByteSums own = {0};
    for (size_t pair = 0; pair < depth / 2; pair += 2) {
        const float *a_low = a.data + first_of_pair(pair), *b_low = b.data + first_of_pair(pair) * b.stride;
        const float *a_high = a_low + LANES, *b_high = b_low + LANES * b.stride;
        add_squares(own.low, a_low, a.stride, b_low, b.stride);
        add_squares(own.mixed, a_high, a.stride, b_low, b.stride);
        add_squares(own.mixed, a_low, a.stride, b_high, b.stride);
        add_squares(own.high, a_high, a.stride, b_high, b.stride);
    }
    UNROLL for (size_t row = 0; row < UNIT_ROWS; row += 2) {
        squares_to_rows(&own.low[row], &own.low[row + 1]);
        squares_to_rows(&own.mixed[row], &own.mixed[row + 1]);
        squares_to_rows(&own.high[row], &own.high[row + 1]);
    }
    *sums = own;
}

#endif

static void multiply(TileProduct product, Upcoming upcoming) {
    Prefetcher ahead = spread(upcoming, divide_up(product.rows, UNIT_ROWS) * (product.width / LANES));
    start_unit();
    for (size_t first = 0; first < product.rows; first += UNIT_ROWS) {
        for (size_t column = 0; column < product.width; column += LANES) {
            ByteSums sums;
            advance(&ahead);
            multiply_bytes((Rows){product.a.data + first * product.a.stride, product.a.stride},
                           (Rows){product.b.data + column, product.b.stride}, product.depth, &sums);
            for (size_t row = 0; row < min_size(UNIT_ROWS, product.rows - first); row++) {
                vint sum = (sums.high[row] << 16) + (sums.mixed[row] << 8) + sums.low[row];
                store_sums(INT16_PAIRS, &product, first + row, column, to_floats(sum));
            }
        }
    }
    release_unit();
}

static float load_query(const float *query, size_t size, float *words) {
    float scale = FOR_ISA(int16_keys).load_query(query, size, words);
    split_row(words, size / 2);
    return scale;
}

static void load_keys(Tile *keys) {
    FOR_ISA(int16_keys).load(keys);
    split_columns(keys->words, keys->width, KEY_TILE);
}

static void score(const Band *band, const Tile *keys, Upcoming upcoming) {
    multiply(scores_product(band, keys), upcoming);
}

static void load_values(Tile *values) {
    FOR_ISA(int16_values).load(values);
    split_columns(values->words, KEY_TILE / 2, values->width);
}

// Where a tile lacks tokens, the weights are 0 and the values may be anything.
static void weigh(const Band *band, const Tile *values, Upcoming upcoming) {
    float scales[BAND_ROWS];
    round_weights(band, values, scales);
    for (size_t row = 0; row < band->rows; row++) {
        split_row(band->scores + row * KEY_TILE, KEY_TILE / 2);
    }
    multiply(values_product(band, values, KEY_TILE / 2, scales), upcoming);
}

const KeyKernel FOR_ISA(byte_keys) = {.channels = (size_t)2 * SPLIT_WORDS,
                                      .words = SPLIT_WORDS,
                                      .load_query = load_query,
                                      .load = load_keys,
                                      .score = score};
const ValueKernel FOR_ISA(byte_values) = {load_values, weigh};

#endif
