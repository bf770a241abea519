// The part of onnxruntime's C API that a library of custom ops needs. Its wheels ship no header.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "element_type.h"

enum { API_VERSION = 17, INVALID_ARGUMENT = 2 };
typedef enum { REQUIRED, OPTIONAL } Presence;

typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorInfo;
typedef struct OrtValue OrtValue;
typedef struct OrtApi OrtApi;
typedef struct OrtCustomOp OrtCustomOp;

struct OrtCustomOp {
    uint32_t version;
    const void *CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    ElementType (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    ElementType (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    const void *KernelCompute;
    void (*KernelDestroy)(void *);
    Presence (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    Presence (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    const void *GetVariadicInputMinArity, *GetVariadicInputHomogeneity;
    const void *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity;
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
    const void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
};

// The real table only ever grows at its end. This skips its entries `first` to `last`.
#define SKIP(first, last) const void *skipped_##first[(last) - (first) + 1]

struct OrtApi {
    OrtStatus *(*CreateStatus)(int, const char *);
    SKIP(1, 1);
    const char *(*GetErrorMessage)(const OrtStatus *);
    SKIP(3, 25);
    OrtStatus *(*CreateCustomOpDomain)(const char *, OrtCustomOpDomain **);
    OrtStatus *(*CustomOpDomain_Add)(OrtCustomOpDomain *, const OrtCustomOp *);
    OrtStatus *(*AddCustomOpDomain)(OrtSessionOptions *, OrtCustomOpDomain *);
    SKIP(29, 50);
    OrtStatus *(*GetTensorMutableData)(const OrtValue *, void **);
    SKIP(52, 59);
    OrtStatus *(*GetTensorElementType)(const OrtTensorInfo *, ElementType *);
    OrtStatus *(*GetDimensionsCount)(const OrtTensorInfo *, size_t *);
    OrtStatus *(*GetDimensions)(const OrtTensorInfo *, int64_t *, size_t);
    SKIP(63, 64);
    OrtStatus *(*GetTensorTypeAndShape)(const OrtValue *, OrtTensorInfo **);
    SKIP(66, 84);
    OrtStatus *(*KernelInfoGetAttribute_float)(const OrtKernelInfo *, const char *, float *);
    OrtStatus *(*KernelInfoGetAttribute_int64)(const OrtKernelInfo *, const char *, int64_t *);
    OrtStatus *(*KernelInfoGetAttribute_string)(const OrtKernelInfo *, const char *, char *, size_t *);
    OrtStatus *(*KernelContext_GetInputCount)(const OrtKernelContext *, size_t *);
    SKIP(89, 89);
    OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t, const OrtValue **);
    OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **);
    SKIP(92, 92);
    void (*ReleaseStatus)(OrtStatus *);
    SKIP(94, 98);
    void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorInfo *);
    SKIP(100, 162);
    OrtStatus *(*KernelInfoGetAttributeArray_int64)(const OrtKernelInfo *, const char *, int64_t *, size_t *);
    SKIP(164, 273);
    OrtStatus *(*KernelContext_ParallelFor)(const OrtKernelContext *, void (*)(void *, size_t), size_t,
                                            size_t, void *);
};

typedef struct {
    const OrtApi *(*GetApi)(uint32_t);
} OrtApiBase;
