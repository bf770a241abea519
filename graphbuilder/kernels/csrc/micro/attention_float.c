// Attention's products in fp32, and the loading of tiles that every kernel shares.
#include "attention_products.h"

INLINE void convert(const ElementType type, const char *from, size_t size, float scale, float *to) {
    size_t bytes = element_bytes(type);
    for (size_t i = 0; i < size; i += LANES) {
        const void *source = from + i * bytes;
        vfloat tail = splat(0);
        if (i + LANES > size) {
            source = memcpy(&tail, source, (size - i) * bytes);
        }
        store(to + i, type == INT8      ? load_int8(source) * scale
                      : type == INT16   ? to_floats(load_int16(source)) * scale
                      : type == FLOAT16 ? load_float16(source)
                                        : load(source));
    }
}

Rows load_floats(const Tile *tile, size_t width, float *room) {
    const Heads *heads = tile->heads;
    size_t size = heads->size;
    // Rows that lie far apart would fall into the same few sets of the cache.
    if (heads->type == FLOAT32 && heads->token_stride == width && size == width && tile->count == KEY_TILE) {
        return (Rows){(float *)tile->source, width};
    }
    if (tile->count < KEY_TILE || round_up(size, LANES) < width) {
        memset(room, 0, KEY_TILE * width * sizeof(float));
    }
    for (size_t token = 0; token < tile->count; token++) {
        const char *from = tile->source + token * token_bytes(heads);
        float *to = room + token * width;
        if (heads->type == INT8) {
            convert(INT8, from, size, token_scale(heads, from), to);
        } else if (heads->type == INT16) {
            convert(INT16, from, size, token_scale(heads, from), to);
        } else if (heads->type == FLOAT16) {
            convert(FLOAT16, from, size, 1, to);
        } else {
            convert(FLOAT32, from, size, 1, to);
        }
    }
    return (Rows){room, width};
}

void transpose_keys(Tile *keys, Rows rows) {
    float *to = keys->room;
    keys->words = keys->is_transposed ? (Rows){to, KEY_TILE} : rows;
    for (size_t key = 0; key < KEY_TILE && keys->is_transposed; key += LANES) {
        for (size_t word = 0, width = keys->width; word < width; word += QUAD) {
            vfloat columns[QUAD];
            load_columns(rows.data + key * rows.stride + word, rows.stride, columns);
            UNROLL for (size_t i = 0; i < QUAD; i++) { store(to + (word + i) * KEY_TILE + key, columns[i]); }
        }
    }
}

static float load_query(const float *query, size_t size, float *words) {
    memcpy(words, query, size * sizeof(float));
    return 1;
}

static void load_keys(Tile *keys) {
    transpose_keys(keys, load_floats(keys, keys->width, keys->is_transposed ? keys->scratch : keys->room));
}

static void load_values(Tile *values) { values->words = load_floats(values, values->width, values->room); }

__attribute__((noinline)) static void multiply(TileProduct product, Upcoming upcoming) {
    multiply_tile(FLOAT_WORDS, product, upcoming);
}

static void score(const Band *band, const Tile *keys, Upcoming upcoming) {
    if (keys->is_transposed) {
        multiply(scores_product(band, keys), upcoming);
    } else {
        dot_tile(FLOAT_WORDS, band, keys, upcoming);
    }
}

static void weigh(const Band *band, const Tile *values, Upcoming upcoming) {
    multiply(values_product(band, values, values->count, NULL), upcoming);
}

const KeyKernel FOR_ISA(float_keys) = {.channels = LANES,
                                       .words = LANES,
                                       .transposing_rows = 4,
                                       .load_query = load_query,
                                       .load = load_keys,
                                       .score = score};
const ValueKernel FOR_ISA(float_values) = {load_values, weigh};
