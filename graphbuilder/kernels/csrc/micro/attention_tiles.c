// The two matrix products of attention. attention_tiles.h says what each does.
#include "attention_tiles.h"

enum {
    PATCH_ROWS = 6,
    PATCH_VECTORS = REGISTERS == 32 ? 4 : 2,
    // From so many rows, transposing the keys costs less than summing across lanes for every score.
    TRANSPOSING_ROWS = 6,
    KEYS_AT_ONCE = 4,
    // A product prefetches after so many steps along its depth.
    STEP_DEPTH = 4,
};

// Spreads the prefetches of an Upcoming evenly over the steps of a loop.
typedef struct {
    const void *start;
    size_t bytes, done, step_bytes;
} Prefetcher;

INLINE Prefetcher spread(Upcoming upcoming, size_t steps) {
    size_t lines = divide_up(upcoming.bytes, CACHE_LINE);
    return (Prefetcher){upcoming.start, upcoming.bytes, 0, divide_up(lines, max_size(steps, 1)) * CACHE_LINE};
}

INLINE void advance(Prefetcher *ahead) {
    size_t end = min_size(ahead->done + ahead->step_bytes, ahead->bytes);
    for (; ahead->done < end; ahead->done += CACHE_LINE) {
        prefetch(ahead->start, ahead->done, CACHE_LINE);
    }
}

INLINE void convert(const ElementType type, const char *from, size_t size, float *to) {
    size_t bytes = element_bytes(type);
    for (size_t i = 0; i < size; i += LANES) {
        const void *source = from + i * bytes;
        vfloat tail = splat(0);
        if (i + LANES > size) {
            source = memcpy(&tail, source, (size - i) * bytes);
        }
        store(to + i, type == INT8      ? load_int8(source)
                      : type == FLOAT16 ? load_float16(source)
                                        : load(source));
    }
}

Rows load_tile(const Heads *heads, size_t sequence, size_t head, Span tokens, float *scratch) {
    size_t count = tokens.end - tokens.first, size = heads->size, width = round_up(size, LANES);
    size_t token_bytes = heads->token_stride * element_bytes(heads->type);
    char *from = vector_at(heads, sequence, head, tokens.first);
    // Rows that lie far apart would fall into the same few sets of the cache.
    if (heads->type == FLOAT32 && heads->token_stride == width && size == width && count == KEY_TILE) {
        return (Rows){(float *)from, width};
    }
    for (size_t token = 0; token < count; token++, from += token_bytes) {
        if (heads->type == INT8) {
            convert(INT8, from, size, scratch + token * width);
        } else if (heads->type == FLOAT16) {
            convert(FLOAT16, from, size, scratch + token * width);
        } else {
            convert(FLOAT32, from, size, scratch + token * width);
        }
    }
    memset(scratch + count * width, 0, (KEY_TILE - count) * width * sizeof(float));
    return (Rows){scratch, width};
}

// c[rows, vectors] = a[rows, depth] @ b[depth, vectors], added to c if `adds`.
typedef struct {
    Rows a, b, c;
    size_t depth;
    bool adds;
} Product;

INLINE void multiply_patch(const size_t rows, const size_t vectors, const Product *product, size_t first_row,
                           size_t column, Prefetcher *ahead) {
    const float *a = product->a.data + first_row * product->a.stride, *b = product->b.data + column;
    float *c = product->c.data + first_row * product->c.stride + column;
    vfloat sums[PATCH_ROWS][PATCH_VECTORS];
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            sums[row][v] = product->adds ? load(c + row * product->c.stride + v * LANES) : splat(0);
        }
    }
    for (size_t i = 0; i < product->depth; i++, b += product->b.stride) {
        if (i % STEP_DEPTH == 0) {
            advance(ahead);
        }
        vfloat across[PATCH_VECTORS];
        UNROLL for (size_t v = 0; v < vectors; v++) { across[v] = load(b + v * LANES); }
        UNROLL for (size_t row = 0; row < rows; row++) {
            vfloat factor = splat(a[row * product->a.stride + i]);
            UNROLL for (size_t v = 0; v < vectors; v++) {
                sums[row][v] = multiply_add(factor, across[v], sums[row][v]);
            }
        }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            store(c + row * product->c.stride + v * LANES, sums[row][v]);
        }
    }
}

// One column of patches, `vectors` wide.
INLINE void multiply_column(const size_t vectors, const Product *product, size_t rows, size_t column,
                            Prefetcher *ahead) {
    for (size_t row = 0; row < rows; row += PATCH_ROWS) {
        size_t count = min_size(PATCH_ROWS, rows - row);
        WITH_CONSTANT(count, PATCH_ROWS, multiply_patch, vectors, product, row, column, ahead);
    }
}

static void multiply(Product product, size_t rows, size_t width, Upcoming upcoming) {
    size_t patch_width = (size_t)PATCH_VECTORS * LANES;
    size_t patches = divide_up(rows, PATCH_ROWS) * divide_up(width, patch_width);
    Prefetcher ahead = spread(upcoming, patches * divide_up(product.depth, STEP_DEPTH));
    for (size_t column = 0; column < width; column += patch_width) {
        size_t vectors = min_size(patch_width, width - column) / LANES;
        WITH_CONSTANT(vectors, PATCH_VECTORS, multiply_column, &product, rows, column, &ahead);
    }
}

// to[width, KEY_TILE] = keys.T
static void transpose_tile(Rows keys, size_t width, float *to) {
    for (size_t key = 0; key < KEY_TILE; key += LANES) {
        for (size_t channel = 0; channel < width; channel += LANES) {
            vfloat square[LANES];
            UNROLL for (size_t i = 0; i < LANES; i++) {
                square[i] = load(keys.data + (key + i) * keys.stride + channel);
            }
            transpose(square);
            UNROLL for (size_t i = 0; i < LANES; i++) {
                store(to + (channel + i) * KEY_TILE + key, square[i]);
            }
        }
    }
}

// For few rows: dot products straight from the keys' own layout, which they read in order.
static void dot_tile(Rows queries, size_t rows, Rows keys, size_t width, float *scores, Upcoming upcoming) {
    Prefetcher ahead = spread(upcoming, rows * (KEY_TILE / KEYS_AT_ONCE));
    for (size_t first = 0; first < KEY_TILE; first += LANES) {
        for (size_t row = 0; row < rows; row++) {
            const float *query = queries.data + row * queries.stride;
            vfloat sums[LANES];
            UNROLL for (size_t key = 0; key < LANES; key += KEYS_AT_ONCE) {
                advance(&ahead);
                UNROLL for (size_t i = key; i < key + KEYS_AT_ONCE; i++) { sums[i] = splat(0); }
                for (size_t channel = 0; channel < width; channel += LANES) {
                    UNROLL for (size_t i = key; i < key + KEYS_AT_ONCE; i++) {
                        vfloat x = load(keys.data + (first + i) * keys.stride + channel);
                        sums[i] = multiply_add(load(query + channel), x, sums[i]);
                    }
                }
            }
            store(scores + row * KEY_TILE + first, sums_of_lanes(sums));
        }
    }
}

void score_tile(Rows queries, size_t rows, Rows keys, size_t width, float *scores, float *scratch,
                Upcoming upcoming) {
    if (rows < TRANSPOSING_ROWS) {
        dot_tile(queries, rows, keys, width, scores, upcoming);
        return;
    }
    transpose_tile(keys, width, scratch);
    multiply((Product){queries, {scratch, KEY_TILE}, {scores, KEY_TILE}, width, false}, rows, KEY_TILE,
             upcoming);
}

void weigh_tile(float *weights, size_t rows, size_t count, Rows values, size_t width, float *sums,
                Upcoming upcoming) {
    multiply((Product){{weights, KEY_TILE}, values, {sums, width}, count, true}, rows, width, upcoming);
}
