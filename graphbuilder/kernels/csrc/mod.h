// A mod changes one query's scores, and hides keys by giving them -infinity. mods.py writes one in C for each
// score_mod and mask_mod. It reads its numbers from operands, which are inputs of the Attention node.
#pragma once

#include "common.h"
#include "element_type.h"

// In the graph, a score this low stands for a hidden key.
#define HIDDEN (-1e30f)

enum { MAX_OPERANDS = 28, MAX_TESTS = 2 };

// Apart from a table, an operand broadcasts to [batch, heads, queries, keys]. Keys past its end are hidden.
typedef enum { SAME_FOR_ALL_KEYS, PER_KEY, TABLE } OperandKind;

typedef struct {
    ElementType type;
    OperandKind kind;
} OperandSpec;

// The part of an operand that belongs to one query of one head, or the whole of a table.
typedef struct {
    const void *data;
    size_t count;
} Operand;

// A condition that every visible key meets.
typedef struct {
    // False only if all keys from `first` up to `end` are hidden.
    bool (*shows_any)(const Operand *operands, size_t first, size_t end);
    // A bit for each operand that it reads.
    unsigned operands;
} MaskTest;

typedef struct {
    // What an Attention node calls it: a digest of its source.
    int64_t id;
    size_t operand_count;
    OperandSpec operands[MAX_OPERANDS];
    // The last one is the whole mask. One before it is a part that many rows may share, as in a document.
    MaskTest tests[MAX_TESTS];
    // scores[0] is key `first`'s. Returns false if it divided by zero, or looked outside a table.
    bool (*apply)(const Operand *operands, size_t first, size_t end, float *restrict scores);
} Mod;

// NULL if the library has no such mod.
const Mod *find_mod(int64_t id);
