// The Attention op: queries, keys and values that are given whole, with an optional mask or mod.
#include "attention.h"

#include <math.h>

enum { QUERIES, KEYS, VALUES, KEY_LENGTHS, FIRST_OPERAND };

typedef struct {
    // These two are needed only for tensors whose heads are merged.
    size_t heads, kv_heads;
    // A scale of 0 stands for 1 / sqrt(head size).
    float scale, softcap;
    // Query i then sees the keys up to i.
    bool is_causal;
    bool gives_log_sum_exp;
    bool names_mod;
    const Mod *mod;
} Attributes;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){.heads = size_attribute(node, "heads"),
                                             .kv_heads = size_attribute(node, "kv_heads"),
                                             .scale = float_attribute(node, "scale"),
                                             .softcap = float_attribute(node, "softcap"),
                                             .is_causal = size_attribute(node, "is_causal"),
                                             .gives_log_sum_exp = size_attribute(node, "gives_log_sum_exp"),
                                             .names_mod = integer_attribute(node, "mod"),
                                             .mod = find_mod(integer_attribute(node, "mod"))};
}

// Checks one operand of the mod, and lowers `keys` to the number that it covers.
static bool view_operand(Attention *attention, size_t index, size_t *keys) {
    Call *call = attention->call;
    OperandSpec spec = attention->mod->operands[index];
    Tensor tensor = input(call, FIRST_OPERAND + index);
    OperandView *view = &attention->operands[index];
    *view = (OperandView){.whole = {tensor.data, tensor.count}};
    if (!require(call, tensor.type == spec.type && tensor.rank <= 4,
                 "a mask or a mod's operand has a wrong type")) {
        return false;
    }
    if (spec.kind == TABLE) {
        return require(call, tensor.count > 0, "a mod's table is empty");
    }
    size_t dims[4] = {1, 1, 1, 1}, full[3] = {attention->batch, attention->heads, attention->queries};
    memcpy(dims + 4 - tensor.rank, tensor.dims, tensor.rank * sizeof(size_t));
    size_t *strides[3] = {&view->batch_stride, &view->head_stride, &view->query_stride};
    size_t stride = dims[3] * element_bytes(spec.type);
    bool fits = spec.kind == PER_KEY || dims[3] == 1;
    for (size_t axis = 3; axis-- > 0; stride *= dims[axis]) {
        fits = fits && (dims[axis] == 1 || dims[axis] == full[axis]);
        *strides[axis] = dims[axis] == 1 ? 0 : stride;
    }
    *keys = spec.kind == PER_KEY ? min_size(*keys, dims[3]) : *keys;
    return require(call, fits, "a mask or a mod's operand does not broadcast to the scores");
}

static void run(Call *call) {
    const Attributes *attributes = call->attributes;
    Tensor q = input(call, QUERIES), k = input(call, KEYS), v = input(call, VALUES);
    Tensor key_lengths = input(call, KEY_LENGTHS);
    size_t batch = q.dims[0], heads = q.rank == 4 ? q.dims[1] : attributes->heads;
    size_t kv_heads = k.rank == 4 ? k.dims[1] : attributes->kv_heads;
    if (!require(call,
                 has_heads(&q, batch, heads) && has_heads(&k, batch, kv_heads) &&
                     has_heads(&v, batch, kv_heads) && heads % kv_heads == 0,
                 "q, k and v do not fit together in batch and heads")) {
        return;
    }
    Attention attention = {.call = call,
                           .batch = batch,
                           .heads = heads,
                           .kv_heads = kv_heads,
                           .queries = tokens_of(&q),
                           .q = heads_of(&q, heads),
                           .k = heads_of(&k, kv_heads),
                           .v = heads_of(&v, kv_heads),
                           .softcap = attributes->softcap,
                           .is_causal = attributes->is_causal,
                           .gives_log_sum_exp = attributes->gives_log_sum_exp,
                           .mod = attributes->mod};
    attention.scale = attributes->scale != 0 ? attributes->scale : 1 / sqrtf((float)attention.q.size);
    size_t keys = tokens_of(&k);
    require(call, attention.q.size == attention.k.size && tokens_of(&v) == keys,
            "q, k and v do not fit together in size");
    require(call, !is_given(&key_lengths) || key_lengths.count == batch,
            "there must be one key length for each row");
    require(call, attention.mod || !attributes->names_mod, "the mod is not registered");
    for (size_t i = 0; attention.mod && i < attention.mod->operand_count; i++) {
        view_operand(&attention, i, &keys);
    }

    Sequence *sequences = allocate(call, batch, sizeof(Sequence));
    for (size_t row = 0; row < batch && !call->failure; row++) {
        size_t length = is_given(&key_lengths) ? (size_t)((const int64_t *)key_lengths.data)[row] : keys;
        require(call, length <= tokens_of(&k), "a key length is outside the keys");
        sequences[row] = (Sequence){.queries = attention.queries, .keys = min_size(length, keys)};
    }
    Tensor y = q;
    y.dims[y.rank - 1] = (attention.v.size + attention.gives_log_sum_exp) * (y.rank == 4 ? 1 : heads);
    y.data = output(call, 0, &y);
    if (!call->failure) {
        attention.sequences = sequences;
        attention.output = heads_of(&y, heads);
        attend(&attention);
    }
    release(sequences);
}

// Attention(q, k, v, key lengths, the mod's operands...). Each of q, k and v is [batch, heads, tokens, size]
// or [batch, tokens, heads * size], and the output is laid out as q is.
const Op attention_op = {
    .name = "Attention",
    .input_count = FIRST_OPERAND + MAX_OPERANDS,
    .inputs = {FLOAT32, FLOAT32, FLOAT32, INT64},
    .output_count = 1,
    .outputs = {FLOAT32},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = run,
};
