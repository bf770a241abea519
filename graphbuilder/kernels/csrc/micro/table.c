// One instruction set's table of micro-kernels.
#include "micro_kernels.h"
#include "vector.h"

extern const MatmulKernel FOR_ISA(int4_matmul), FOR_ISA(int8_matmul), FOR_ISA(bfloat16_matmul),
    FOR_ISA(float16_matmul);
AttendBlock FOR_ISA(attend_block);
RecurHead FOR_ISA(recur_head);

const MicroKernels FOR_ISA(micro_kernels) = {
    .matmul = {[INT4_WEIGHTS] = &FOR_ISA(int4_matmul),
               [INT8_WEIGHTS] = &FOR_ISA(int8_matmul),
               [BFLOAT16_WEIGHTS] = &FOR_ISA(bfloat16_matmul),
               [FLOAT16_WEIGHTS] = &FOR_ISA(float16_matmul)},
    .attend_block = FOR_ISA(attend_block),
    .recur_head = FOR_ISA(recur_head),
};
