// The types of a tensor's elements, numbered as in ONNX.
#pragma once

#include <stddef.h>

typedef enum {
    ANY_TYPE = 0,
    FLOAT32 = 1,
    UINT8 = 2,
    INT8 = 3,
    UINT16 = 4,
    INT16 = 5,
    INT32 = 6,
    INT64 = 7,
    BOOL = 9,
    FLOAT16 = 10,
    FLOAT64 = 11,
    UINT32 = 12,
    UINT64 = 13,
    BFLOAT16 = 16,
} ElementType;

// 0 for a type that is not listed above.
static inline size_t element_bytes(ElementType type) {
    static const unsigned char bytes[] = {
        [BOOL] = 1,    [UINT8] = 1,  [INT8] = 1,  [UINT16] = 2,  [INT16] = 2,  [BFLOAT16] = 2, [FLOAT16] = 2,
        [FLOAT32] = 4, [UINT32] = 4, [INT32] = 4, [FLOAT64] = 8, [UINT64] = 8, [INT64] = 8};
    return (size_t)type < sizeof bytes ? bytes[type] : 0;
}
