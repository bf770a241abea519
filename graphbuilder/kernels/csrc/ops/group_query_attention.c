// The GroupQueryAttention op: rotary, the KV cache's write and causal attention, as in onnxruntime's own.
#include <math.h>

#include "attention.h"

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
    bool is_interleaved, is_narrow, has_token_scales;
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
                                             .is_narrow = size_attribute(node, "is_narrow"),
                                             .has_token_scales = size_attribute(node, "has_token_scales"),
                                             .is_interleaved = size_attribute(node, "is_interleaved")};
}

static size_t tokens_cached(const Step *step, const Sequence *sequence) {
    return step->shares_cache ? sequence->keys : sequence->first_position;
}

// A cache that is not updated in place is copied, and zero past its new end.
static void carry_over(const Step *step, const Heads *past, const Heads *present, size_t sequence,
                       size_t head) {
    if (past->data != present->data) {
        size_t bytes = token_bytes(present);
        size_t kept = tokens_cached(step, &step->attention.sequences[sequence]);
        char *to = vector_at(present, sequence, head, 0);
        if (kept > 0) {
            memcpy(to, vector_at(past, sequence, head, 0), kept * bytes);
        }
        memset(to + kept * bytes, 0, (step->capacity - kept) * bytes);
    }
}

static void carry_head_over(const void *job, size_t index) {
    const Step *step = job;
    size_t sequence = index / step->attention.kv_heads, head = index % step->attention.kv_heads;
    carry_over(step, &step->past_keys, &step->attention.k, sequence, head);
    carry_over(step, &step->past_values, &step->attention.v, sequence, head);
}

static size_t runs_per_head(const Attention *attention) { return divide_up(attention->queries, KEY_TILE); }

// Writes up to KEY_TILE new tokens of one head.
static void write_run(const void *job, size_t index) {
    const Step *step = job;
    const Attention *attention = &step->attention;
    size_t runs = runs_per_head(attention), first = index % runs * KEY_TILE, size = attention->k.size;
    size_t sequence = index / runs / attention->kv_heads, head = index / runs % attention->kv_heads;
    const Sequence *own = &attention->sequences[sequence];
    float *turned = allocate(attention->call, size, sizeof(float));
    for (size_t token = first; token < min_size(first + KEY_TILE, own->queries) && turned; token++) {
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
    size_t heads = attention->batch * attention->kv_heads, size = attention->k.size;
    if (step->past_keys.data != attention->k.data || step->past_values.data != attention->v.data) {
        for_each_row(attention->call, heads, step->capacity * size, carry_head_over, step);
    }
    if (!step->shares_cache) {
        for_each_row(attention->call, heads * runs_per_head(attention),
                     2 * min_size(attention->queries, KEY_TILE) * size, write_run, step);
    }
}

// Without k and v, q holds all three side by side.
static bool read_projections(Call *call, Step *step) {
    Attention *attention = &step->attention;
    Tensor q = input(call, QUERIES), k = input(call, KEYS), v = input(call, VALUES);
    size_t batch = attention->batch = q.dims[0], heads = attention->heads, kv_heads = attention->kv_heads;
    bool is_packed = !is_given(&k) && !is_given(&v);
    if (!require(
            call,
            kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && q.rank == 3 && q.count > 0 &&
                view_heads(&q, batch, is_packed ? heads + 2 * kv_heads : heads, (Span){0}, &attention->q),
            "q does not divide into its heads")) {
        return false;
    }
    attention->queries = q.dims[1];
    step->new_keys = step->new_values = attention->q;
    if (is_packed) {
        step->new_keys.data = vector_at(&attention->q, 0, heads, 0);
        step->new_values.data = vector_at(&attention->q, 0, heads + kv_heads, 0);
        return true;
    }
    step->shares_cache = k.count == 0;
    size_t dims[MAX_RANK] = {batch, step->shares_cache ? 0 : q.dims[1], kv_heads * attention->q.size};
    view_heads(&k, batch, kv_heads, (Span){0}, &step->new_keys);
    view_heads(&v, batch, kv_heads, (Span){0}, &step->new_values);
    return require(call, has_dims(&k, 3, dims) && has_dims(&v, 3, dims), "k and v do not fit q");
}

static bool open_cache(Call *call, const Step *step, size_t which, Heads *past, Heads *present) {
    const Attention *attention = &step->attention;
    Tensor cache = input(call, PAST_KEYS + which), scales = input(call, KEY_SCALES + which);
    const Attributes *attributes = call->attributes;
    size_t batch = attention->batch, heads = attention->kv_heads;
    if (!require(call,
                 cache.rank == 4 && cache.dims[2] == step->past_capacity &&
                     view_heads(&cache, batch, heads, (Span){0}, past),
                 "the cache does not fit q")) {
        return false;
    }
    cache.dims[2] = step->capacity;
    cache.data = output(call, 1 + which, &cache);
    view_heads(&cache, batch, heads, (Span){0}, present);
    return scale_cache(call, present, heads, &scales, attributes->has_token_scales) &&
           require(call, present->size == attention->q.size, "the cache does not fit q");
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
                               .is_narrow = attributes->is_narrow,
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
    view_heads(&y, attention->batch, attention->heads, (Span){0}, &attention->output);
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
                                        OP_FOR_CACHE_OF(INT16), OP_FOR_CACHE_OF(INT8)};
