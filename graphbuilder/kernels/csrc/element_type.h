// The types of a tensor's elements that the kernels take, numbered as in ONNX.
#pragma once

#include <stddef.h>

typedef enum {
    ANY_TYPE = 0,
    FLOAT32 = 1,
    UINT8 = 2,
    INT8 = 3,
    INT32 = 6,
    INT64 = 7,
    BOOL = 9,
    FLOAT16 = 10,
} ElementType;

static inline size_t element_bytes(ElementType type) {
    return type == INT64 ? 8 : type == FLOAT32 || type == INT32 ? 4 : type == FLOAT16 ? 2 : 1;
}
