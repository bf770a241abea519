// Attention's products in int16, summed in int32. Each query, key, value and row of weights has its own
// scale, so no token's rounding depends on another.
#include "attention_products.h"
#include "int16_codes.h"

// A tile's vectors as KEY_TILE rows of `width` words, and their scales. A 16-bit cache is read in place.
static Rows load_codes(Tile *tile, size_t width, float *room) {
    const Heads *heads = tile->heads;
    size_t size = heads->size, count = tile->count, apart = token_bytes(heads);
    bool is_whole = count == KEY_TILE && size == 2 * width;
    bool has_codes = heads->type == INT16 || heads->type == INT8;
    if (is_whole && heads->type == INT16) {
        for (size_t token = 0; token < KEY_TILE; token++) {
            memcpy(&tile->scales[token], tile->source + token * apart + size * sizeof(int16_t),
                   sizeof(float));
        }
        return (Rows){(float *)tile->source, apart / sizeof(float)};
    }
    Rows floats = has_codes ? (Rows){0} : load_floats(tile, round_up(size, LANES), tile->scratch);
    if (!is_whole) {
        memset(room, 0, KEY_TILE * width * sizeof(float));
        memset(tile->scales, 0, sizeof tile->scales);
    }
    for (size_t token = 0; token < count; token++) {
        const void *from = tile->source + token * apart;
        int16_t *restrict codes = (int16_t *)(room + token * width);
        tile->scales[token] = has_codes ? token_scale(heads, from)
                                        : round_to_int16(floats.data + token * floats.stride, size, codes);
        if (heads->type == INT8) {
            for (size_t i = 0; i < size; i++) {
                codes[i] = ((const int8_t *)from)[i]; // NOLINT(*-signed-char-misuse)
            }
        } else if (heads->type == INT16) {
            memcpy(codes, from, size * sizeof(int16_t));
        }
    }
    return (Rows){room, width};
}

// The part of the scratch that `load_floats` leaves free.
static float *beside_floats(const Tile *tile) {
    return tile->scratch + KEY_TILE * round_up(tile->heads->size, LANES);
}

static float load_query(const float *query, size_t size, float *words) {
    return round_to_int16(query, size, (int16_t *)words);
}

static void load_keys(Tile *keys) {
    transpose_keys(keys,
                   load_codes(keys, keys->width, keys->is_transposed ? beside_floats(keys) : keys->room));
}

static void load_values(Tile *values) {
    size_t width = values->width;
    Rows codes = load_codes(values, width / 2, beside_floats(values));
    values->words = (Rows){values->room, width};
    float *to = values->room;
    for (size_t word = 0, pairs = count_pairs(values); word < pairs; word++, to += width) {
        const float *low = codes.data + first_of_pair(word) * codes.stride,
                    *high = low + LANES * codes.stride;
        for (size_t i = 0; i < width; i += LANES) {
            store(to + i, pair_up(load_int16(low + i / 2), load_int16(high + i / 2)));
        }
    }
}

__attribute__((noinline)) static void multiply(TileProduct product, Upcoming upcoming) {
    multiply_tile(INT16_PAIRS, product, upcoming);
}

static void score(const Band *band, const Tile *keys, Upcoming upcoming) {
    if (keys->is_transposed) {
        multiply(scores_product(band, keys), upcoming);
    } else {
        dot_tile(INT16_PAIRS, band, keys, upcoming);
    }
}

// Rounds up to LANES rows of weights in place, and returns their scales. The weights take the values' scales
// first. A row's codes add up to MOST_CODE, so that its product with any codes fits 32 bits.
static vfloat round_rows(float *weights, size_t rows, const float *value_scales) {
    vfloat sums[LANES] = {0};
    for (size_t row = 0; row < rows; row++) {
        vfloat sum = splat(0);
        UNROLL for (size_t i = 0; i < KEY_TILE; i += LANES) {
            vfloat weight = load(weights + row * KEY_TILE + i) * load(value_scales + i);
            store(weights + row * KEY_TILE + i, weight);
            sum += weight;
        }
        sums[row] = sum;
    }
    vfloat scales = (sums_of_lanes(sums) + 1e-32f) * (1.0f / MOST_CODE), inverses = 1 / scales;
    for (size_t row = 0; row < rows; row++, weights += KEY_TILE) {
        vfloat inverse = splat(inverses[row]);
        UNROLL for (size_t word = 0; word < KEY_TILE / 2; word += LANES) {
            vfloat low = multiply_add(load(weights + 2 * word), inverse, splat(ROUNDER));
            vfloat high = multiply_add(load(weights + 2 * word + LANES), inverse, splat(ROUNDER));
            store(weights + word, pair_up((vint)low, (vint)high));
        }
    }
    return scales;
}

void round_weights(const Band *band, const Tile *values, float scales[BAND_ROWS]) {
    for (size_t row = 0; row < band->rows; row += LANES) {
        size_t rows = min_size(LANES, band->rows - row);
        store(scales + row, round_rows(band->scores + row * KEY_TILE, rows, values->scales));
    }
}

static void weigh(const Band *band, const Tile *values, Upcoming upcoming) {
    float scales[BAND_ROWS];
    round_weights(band, values, scales);
    multiply(values_product(band, values, count_pairs(values), scales), upcoming);
}

// For few rows, pairing the values would cost more than widening them to floats.
static void load_unpaired(Tile *values) {
    values->words = load_codes(values, values->width / 2, values->room);
}

static void weigh_widened(const Band *band, const Tile *values, Upcoming upcoming) {
    for (size_t i = 0; i < band->rows * KEY_TILE; i += LANES) {
        store(band->scores + i, load(band->scores + i) * load(values->scales + i % KEY_TILE));
    }
    multiply_tile(WIDENED_CODES, values_product(band, values, values->count, NULL), upcoming);
}

const KeyKernel FOR_ISA(int16_keys) = {.channels = (size_t)2 * LANES,
                                       .words = LANES,
                                       .transposing_rows = 3,
                                       .load_query = load_query,
                                       .load = load_keys,
                                       .score = score};
const ValueKernel FOR_ISA(int16_values) = {load_values, weigh};
const ValueKernel FOR_ISA(widened_values) = {load_unpaired, weigh_widened};
