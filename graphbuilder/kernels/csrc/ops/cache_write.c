// The CacheWrite op: a step's keys or values go to their slots of a cache, in the cache's own type.
#include "heads.h"

enum { CACHE, VECTORS, FIRST_SLOTS, LENGTHS, CHANNEL_SCALES, INPUT_COUNT };

typedef struct {
    Span channels;
    bool has_token_scales;
} Attributes;

typedef struct {
    Heads cache, vectors;
    size_t heads, tokens;
    const int64_t *first_slots, *lengths;
} Writing;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes =
        (Attributes){span_attribute(node, "channels"), size_attribute(node, "has_token_scales")};
}

// Padding becomes zeros, since a NaN among the values would outlive any mask.
static void write_token(const void *job, size_t index) {
    const Writing *writing = job;
    size_t sequence = index / writing->tokens, token = index % writing->tokens;
    size_t slot = (size_t)writing->first_slots[sequence] + token;
    for (size_t head = 0; head < writing->heads; head++) {
        if ((int64_t)token < writing->lengths[sequence]) {
            store_vector(&writing->cache, sequence, head, slot,
                         vector_at(&writing->vectors, sequence, head, token));
        } else {
            memset(vector_at(&writing->cache, sequence, head, slot), 0, token_bytes(&writing->cache));
        }
    }
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor past = input(call, CACHE), vectors = input(call, VECTORS), scales = input(call, CHANNEL_SCALES);
    Tensor first_slots = input(call, FIRST_SLOTS), lengths = input(call, LENGTHS), present = past;
    size_t batch = past.dims[0], heads = past.dims[1], capacity = past.dims[2];
    Writing writing = {.heads = heads, .first_slots = first_slots.data, .lengths = lengths.data};
    present.data = output(call, 0, &past);
    if (!require(call, past.rank == 4 && view_heads(&present, batch, heads, (Span){0}, &writing.cache),
                 "the cache must have four axes") ||
        !scale_cache(call, &writing.cache, heads, &scales, attributes->has_token_scales) ||
        !require(call,
                 view_heads(&vectors, batch, heads, attributes->channels, &writing.vectors) &&
                     writing.vectors.size == writing.cache.size,
                 "the new vectors do not fit the cache") ||
        !require(call, first_slots.count == batch && lengths.count == batch,
                 "there must be one length for each row")) {
        return;
    }
    writing.tokens = tokens_of(&vectors);
    for (size_t row = 0; row < batch; row++) {
        size_t first = (size_t)writing.first_slots[row];
        require(call, first <= capacity && writing.tokens <= capacity - first,
                "a row is longer than the cache");
    }
    if (present.data != past.data && past.count > 0) {
        memcpy(present.data, past.data, past.count * element_bytes(past.type));
    }
    for_each_row(call, batch * writing.tokens, heads * writing.cache.size, write_token, &writing);
}

// CacheWrite(cache, vectors, first slots, lengths, channel scales) gives the cache, in place if it is so
// bound.
const Op cache_write_op = {
    .name = "CacheWrite",
    .input_count = INPUT_COUNT,
    .inputs = {ANY_TYPE, FLOAT32, INT64, INT64, FLOAT32},
    .output_count = 1,
    .outputs = {ANY_TYPE},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
