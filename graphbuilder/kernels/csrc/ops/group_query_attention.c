// The GroupQueryAttention op: rotary, the KV cache's write and causal attention, as in onnxruntime's own.
#include <math.h>

#include "attention.h"
#include "vector.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    PAST_KEYS,
    PAST_VALUES,
    LAST_POSITIONS,
    TOTAL_LENGTH,
    COS,
    SIN,
    SINKS,
    KEY_SCALES,
    VALUE_SCALES,
    QUERY_LENGTHS,
    INPUT_COUNT,
};

typedef struct {
    size_t heads, kv_heads, window;
    // A scale of 0 stands for 1 / sqrt(head size).
    float scale, softcap;
    bool is_interleaved;
} Attributes;

// The step's new keys and values, and the cache as it came in. attention.k and attention.v are what goes out.
typedef struct {
    Attention attention;
    Heads new_keys, new_values, past_keys, past_values;
    size_t past_capacity, capacity;
    // The step has no keys of its own, since another layer has written them to this cache.
    bool shares_cache;
} Step;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){.heads = size_attribute(node, "heads"),
                                             .kv_heads = size_attribute(node, "kv_heads"),
                                             .window = size_attribute(node, "window"),
                                             .scale = float_attribute(node, "scale"),
                                             .softcap = float_attribute(node, "softcap"),
                                             .is_interleaved = size_attribute(node, "is_interleaved")};
}

static void store_vector(const Heads *cache, size_t sequence, size_t head, size_t slot, const float *vector) {
    void *to = vector_at(cache, sequence, head, slot);
    if (cache->type == FLOAT32) {
        memcpy(to, vector, cache->size * sizeof(float));
    } else if (cache->type == FLOAT16) {
        for (size_t i = 0; i < cache->size; i++) {
            ((uint16_t *)to)[i] = float_to_half(vector[i]);
        }
    } else {
        const float *scales = cache->scales + head * cache->size;
        for (size_t i = 0, size = cache->size; i < size; i++) {
            float code = rintf(vector[i] / scales[i]);
            ((int8_t *)to)[i] = (int8_t)(code > INT8_MAX ? INT8_MAX : code > INT8_MIN ? code : INT8_MIN);
        }
    }
}

static size_t tokens_cached(const Step *step, const Sequence *sequence) {
    return step->shares_cache ? sequence->keys : sequence->first_position;
}

// A cache that is not updated in place is copied, and zero past its new end.
static void carry_over(const Step *step, const Heads *past, const Heads *present, size_t sequence,
                       size_t head) {
    if (past->data != present->data) {
        size_t bytes = present->size * element_bytes(present->type);
        size_t kept = tokens_cached(step, &step->attention.sequences[sequence]);
        char *to = vector_at(present, sequence, head, 0);
        if (kept > 0) {
            memcpy(to, vector_at(past, sequence, head, 0), kept * bytes);
        }
        memset(to + kept * bytes, 0, (step->capacity - kept) * bytes);
    }
}

static void write_head(const void *job, size_t task) {
    const Step *step = job;
    const Attention *attention = &step->attention;
    size_t sequence = task / attention->kv_heads, head = task % attention->kv_heads, size = attention->k.size;
    const Sequence *own = &attention->sequences[sequence];
    float *turned = allocate(attention->call, size, sizeof(float));
    carry_over(step, &step->past_keys, &attention->k, sequence, head);
    carry_over(step, &step->past_values, &attention->v, sequence, head);
    for (size_t token = 0; token < own->queries && turned && !step->shares_cache; token++) {
        size_t slot = own->first_position + token;
        rotate_vector(&attention->rotary, slot, vector_at(&step->new_keys, sequence, head, token), size,
                      turned);
        store_vector(&attention->k, sequence, head, slot, turned);
        store_vector(&attention->v, sequence, head, slot,
                     vector_at(&step->new_values, sequence, head, token));
    }
    release(turned);
}

static void write_cache(const Step *step) {
    const Attention *attention = &step->attention;
    size_t tokens = step->past_keys.data == attention->k.data ? attention->queries : step->capacity;
    for_each_row(attention->call, attention->batch * attention->kv_heads, tokens * attention->k.size,
                 write_head, step);
}

// Without k and v, q holds all three side by side.
static bool read_projections(Call *call, Step *step) {
    Attention *attention = &step->attention;
    Tensor q = input(call, QUERIES), k = input(call, KEYS), v = input(call, VALUES);
    size_t batch = attention->batch = q.dims[0], heads = attention->heads, kv_heads = attention->kv_heads;
    bool is_packed = !is_given(&k) && !is_given(&v);
    if (!require(call,
                 kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && q.rank == 3 &&
                     has_heads(&q, batch, is_packed ? heads + 2 * kv_heads : heads) && q.count > 0,
                 "q does not divide into its heads")) {
        return false;
    }
    attention->queries = q.dims[1];
    attention->q = step->new_keys = step->new_values = heads_of(&q, is_packed ? heads + 2 * kv_heads : heads);
    if (is_packed) {
        step->new_keys.data = vector_at(&attention->q, 0, heads, 0);
        step->new_values.data = vector_at(&attention->q, 0, heads + kv_heads, 0);
        return true;
    }
    step->shares_cache = k.count == 0;
    size_t dims[MAX_RANK] = {batch, step->shares_cache ? 0 : q.dims[1], kv_heads * attention->q.size};
    step->new_keys = heads_of(&k, kv_heads);
    step->new_values = heads_of(&v, kv_heads);
    return require(call, has_dims(&k, 3, dims) && has_dims(&v, 3, dims), "k and v do not fit q");
}

static bool open_cache(Call *call, const Step *step, size_t which, Heads *past, Heads *present) {
    const Attention *attention = &step->attention;
    Tensor cache = input(call, PAST_KEYS + which), scales = input(call, KEY_SCALES + which);
    size_t dims[MAX_RANK] = {attention->batch, attention->kv_heads, step->past_capacity, attention->q.size};
    bool has_scales = scales.count == attention->kv_heads * attention->q.size;
    if (!require(call, has_dims(&cache, 4, dims), "the cache does not fit q") ||
        !require(call, cache.type != INT8 || has_scales, "an int8 cache needs a scale for each channel")) {
        return false;
    }
    *past = heads_of(&cache, attention->kv_heads);
    cache.dims[2] = step->capacity;
    cache.data = output(call, 1 + which, &cache);
    *present = heads_of(&cache, attention->kv_heads);
    present->scales = cache.type == INT8 ? scales.data : NULL;
    return !call->failure;
}

// Returns how many positions the tables hold.
static size_t read_rotary(Call *call, Attention *attention) {
    Tensor cos = input(call, COS), sin = input(call, SIN);
    if (!is_given(&cos)) {
        return SIZE_MAX;
    }
    require(call, cos.rank == 2 && has_dims(&sin, 2, cos.dims) && cos.dims[1] <= attention->q.size / 2,
            "the rotary tables do not fit the heads");
    attention->rotary.cos = cos.data;
    attention->rotary.sin = sin.data;
    attention->rotary.pairs = cos.dims[1];
    return cos.dims[0];
}

// Without query lengths, a step as long as `total` is a first one, and any other is filled by every row.
static bool read_lengths(Call *call, const Step *step, size_t total, size_t positions, Sequence *sequences) {
    Tensor last_positions = input(call, LAST_POSITIONS), query_lengths = input(call, QUERY_LENGTHS);
    size_t batch = step->attention.batch, width = step->attention.queries;
    require(call,
            last_positions.count == batch && (!is_given(&query_lengths) || query_lengths.count == batch),
            "there must be one length for each row");
    for (size_t row = 0; row < batch && !call->failure; row++) {
        size_t keys = (size_t)((const int32_t *)last_positions.data)[row] + 1;
        size_t queries = is_given(&query_lengths) ? (size_t)((const int32_t *)query_lengths.data)[row]
                         : width == total         ? keys
                                                  : width;
        require(call, queries <= width && queries <= keys,
                "a row has more new tokens than the step or the row holds");
        sequences[row] = (Sequence){queries, keys, keys - queries};
        require(call, keys <= total && tokens_cached(step, &sequences[row]) <= step->past_capacity,
                "a row is longer than the cache");
        require(call, keys <= positions, "a row is longer than the rotary tables");
    }
    return !call->failure;
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Step step = {.attention = {.call = call,
                               .heads = attributes->heads,
                               .kv_heads = attributes->kv_heads,
                               .rotary.is_interleaved = attributes->is_interleaved,
                               .softcap = attributes->softcap,
                               .is_causal = true,
                               .window = attributes->window}};
    Attention *attention = &step.attention;
    Tensor total = input(call, TOTAL_LENGTH), sinks = input(call, SINKS);
    if (!read_projections(call, &step) ||
        !require(call, total.count == 1 && *(const int32_t *)total.data > 0,
                 "the total length must be one positive number") ||
        !require(call, !is_given(&sinks) || sinks.count == attention->heads,
                 "there must be one sink for each head")) {
        return;
    }
    size_t total_length = (size_t)*(const int32_t *)total.data, size = attention->q.size;
    step.past_capacity = input(call, PAST_KEYS).dims[2];
    step.capacity = max_size(step.past_capacity, total_length);
    attention->scale = attributes->scale != 0 ? attributes->scale : 1 / sqrtf((float)size);
    attention->sinks = sinks.data;

    Sequence *sequences = allocate(call, attention->batch, sizeof(Sequence));
    attention->sequences = sequences;
    Tensor y = {
        .type = FLOAT32, .rank = 3, .dims = {attention->batch, attention->queries, attention->heads * size}};
    y.data = output(call, 0, &y);
    attention->output = heads_of(&y, attention->heads);
    if (read_lengths(call, &step, total_length, read_rotary(call, attention), sequences) &&
        open_cache(call, &step, 0, &step.past_keys, &attention->k) &&
        open_cache(call, &step, 1, &step.past_values, &attention->v)) {
        write_cache(&step);
        attend(attention);
    }
    release(sequences);
}

// The inputs are those of the enum above, and the outputs are y and the cache's keys and values.
#define OP_FOR_CACHE_OF(type) \
    {.name = "GroupQueryAttention", \
     .input_count = INPUT_COUNT, \
     .inputs = {FLOAT32, FLOAT32, FLOAT32, type, type, INT32, INT32, FLOAT32, FLOAT32, FLOAT32, FLOAT32, \
                FLOAT32, INT32}, \
     .output_count = 3, \
     .outputs = {FLOAT32, type, type}, \
     .attribute_bytes = sizeof(Attributes), \
     .read_attributes = read_attributes, \
     .run = run}

const Op group_query_attention_ops[] = {OP_FOR_CACHE_OF(FLOAT32), OP_FOR_CACHE_OF(FLOAT16),
                                        OP_FOR_CACHE_OF(INT8)};
