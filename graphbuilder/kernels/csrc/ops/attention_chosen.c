// Attention over a query's chosen keys. They are copied side by side, and then form a small dense problem.
#include "micro_kernels.h"

// Runs of adjacent slots, in order, and how many slots they have in all.
typedef struct {
    Span *runs;
    size_t count, slots;
} Runs;

// The slots among `keys` that a block's query has chosen. `runs` is to be freed with `release`.
static Runs list_runs(const Attention *attention, const RowBlock *block, size_t query, Span keys) {
    const Chosen *chosen = &attention->chosen;
    size_t group = block->sequence * chosen->groups + block->kv_head % chosen->groups;
    const int64_t *slots = chosen->slots + (group * attention->queries + query) * chosen->count;
    size_t span = keys.end - keys.first, words = divide_up(span, 64);
    Runs found = {.runs = allocate(attention->call, chosen->count + words, sizeof(Span))};
    if (!found.runs) {
        return found;
    }
    // A bit for each key sorts the slots, and drops repeats.
    uint64_t *bits = memset(found.runs + chosen->count, 0, words * sizeof(uint64_t));
    for (size_t i = 0; i < chosen->count; i++) {
        size_t place = (size_t)slots[i] - keys.first;
        if (place < span) {
            bits[place / 64] |= (uint64_t)1 << place % 64;
        }
    }
    for (size_t word = 0; word < words; word++) {
        for (uint64_t left = bits[word]; left; left &= left - 1, found.slots++) {
            size_t slot = keys.first + word * 64 + (size_t)__builtin_ctzll(left);
            if (found.count == 0 || found.runs[found.count - 1].end != slot) {
                found.runs[found.count++].first = slot;
            }
            found.runs[found.count - 1].end = slot + 1;
        }
    }
    return found;
}

// Copies the chosen ones of some items that lie `stride` apart. Returns the end of the copy.
static char *copy_chosen(const Runs *chosen, const char *from, size_t stride, size_t bytes, char *to) {
    for (const Span *run = chosen->runs; run < chosen->runs + chosen->count; run++) {
        size_t at_once = stride == bytes ? run->end - run->first : 1;
        for (size_t slot = run->first; slot < run->end; slot += at_once, to += at_once * bytes) {
            memcpy(to, from + slot * stride, at_once * bytes);
        }
    }
    return to;
}

static Heads gather_heads(const Heads *heads, const RowBlock *block, const Runs *chosen, char *room) {
    Heads own = *heads;
    own.data = room;
    own.token_stride = vector_bytes(heads) / max_size(element_bytes(heads->type), 1);
    own.channel_scales = heads->channel_scales ? heads->channel_scales + block->kv_head * heads->size : NULL;
    copy_chosen(chosen, vector_at(heads, block->sequence, block->kv_head, 0), token_bytes(heads),
                vector_bytes(heads), room);
    return own;
}

// The room that the chosen part of an operand needs.
static size_t operand_bytes(const Attention *attention, size_t index, size_t slots) {
    OperandSpec spec = attention->mod->operands[index];
    size_t heads = attention->operands[index].head_stride ? group_size(attention) : 1;
    return spec.kind == PER_KEY ? round_up(heads * slots * element_bytes(spec.type), CACHE_LINE) : 0;
}

// Points the small problem's operands at the block's own, and gathers those that differ by key.
static void gather_operands(const Attention *attention, const RowBlock *block, size_t query,
                            const Runs *chosen, char *room, Attention *small) {
    Operand operands[MAX_OPERANDS];
    operands_at(attention, block->sequence, block->kv_head * small->heads, query, operands);
    for (size_t i = 0; i < attention->mod->operand_count; i++) {
        size_t stride = attention->operands[i].head_stride,
               bytes = element_bytes(attention->mod->operands[i].type);
        small->operands[i].whole = operands[i];
        if (attention->mod->operands[i].kind == PER_KEY) {
            small->operands[i] =
                (OperandView){.whole.data = room, .head_stride = stride ? chosen->slots * bytes : 0};
            char *to = room;
            for (size_t head = 0; head < (stride ? small->heads : 1); head++) {
                to = copy_chosen(chosen, (const char *)operands[i].data + head * stride, bytes, bytes, to);
            }
            room += operand_bytes(attention, i, chosen->slots);
        }
    }
}

Partial attend_to_chosen(const Attention *attention, const RowBlock *block, Span keys) {
    size_t group = group_size(attention), query = block->first_row / group;
    Runs chosen = list_runs(attention, block, query, keys);
    // In latent attention the keys are the values too.
    bool is_latent = attention->k.data == attention->v.data && attention->k.size == attention->v.size &&
                     attention->k.channel_scales == attention->v.channel_scales;
    size_t key_bytes = round_up(chosen.slots * vector_bytes(&attention->k), CACHE_LINE);
    size_t value_bytes = is_latent ? 0 : round_up(chosen.slots * vector_bytes(&attention->v), CACHE_LINE);
    size_t bytes = key_bytes + value_bytes;
    for (size_t i = 0; attention->mod && i < attention->mod->operand_count; i++) {
        bytes += operand_bytes(attention, i, chosen.slots);
    }
    char *room = allocate(attention->call, bytes, 1);
    Partial partial = {0};
    if (room && chosen.runs) {
        Attention small = *attention;
        Sequence sequence = {.queries = 1, .keys = chosen.slots};
        small.heads = group;
        small.batch = small.kv_heads = small.queries = 1;
        small.sequences = &sequence;
        small.q.data = vector_at(&attention->q, block->sequence, block->kv_head * group, query);
        small.k = gather_heads(&attention->k, block, &chosen, room);
        small.v = is_latent ? small.k : gather_heads(&attention->v, block, &chosen, room + key_bytes);
        if (attention->mod) {
            gather_operands(attention, block, query, &chosen, room + key_bytes + value_bytes, &small);
        }
        RowBlock rows = {.rows = group, .kernel = block->kernel};
        partial = micro_kernels->attend_block(&small, &rows, (Span){0, chosen.slots});
    }
    release(room);
    release(chosen.runs);
    return partial;
}
