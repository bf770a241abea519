// One instruction set's table of micro-kernels.
#include "attention_tiles.h"
#include "micro_kernels.h"

extern const MatmulKernel FOR_ISA(int4_matmul), FOR_ISA(int8_matmul), FOR_ISA(bfloat16_matmul),
    FOR_ISA(float16_matmul), FOR_ISA(float32_matmul), int4_on_tiles, int8_on_tiles, bfloat16_on_tiles;
AttendBlock FOR_ISA(attend_block);
ScoreBlock FOR_ISA(score_block);
RecurHead FOR_ISA(recur_head);

#define ATTENTION(keys, values, least_rows) {&FOR_ISA(keys##_keys), &FOR_ISA(values##_values), least_rows}
#define FOR_FEW_ROWS ATTENTION(int16, widened, 0)

const MicroKernels FOR_ISA(micro_kernels) = {
    .matmul = {[INT4_WEIGHTS] = &FOR_ISA(int4_matmul),
               [INT8_WEIGHTS] = &FOR_ISA(int8_matmul),
               [BFLOAT16_WEIGHTS] = &FOR_ISA(bfloat16_matmul),
               [FLOAT16_WEIGHTS] = &FOR_ISA(float16_matmul),
               [FLOAT32_WEIGHTS] = &FOR_ISA(float32_matmul)},
    .attend_block = FOR_ISA(attend_block),
    .score_block = FOR_ISA(score_block),
    .exact_attention = ATTENTION(float, float, 0),
    .recur_head = FOR_ISA(recur_head),
#if defined(ISA_AMX)
    .matmul_of_many_rows = {[INT4_WEIGHTS] = &int4_on_tiles,
                            [INT8_WEIGHTS] = &int8_on_tiles,
                            [BFLOAT16_WEIGHTS] = &bfloat16_on_tiles},
    .narrow_attention = {ATTENTION(byte, byte, 32), ATTENTION(int16, int16, 7), FOR_FEW_ROWS},
#elif defined(ISA_NEON_I8MM)
    .narrow_attention = {ATTENTION(byte, byte, 7), FOR_FEW_ROWS},
#elif defined(ISA_NEON)
    // An int16 product takes NEON more instructions than one of floats.
    .narrow_attention = {ATTENTION(float, float, 7), FOR_FEW_ROWS},
#else
    .narrow_attention = {ATTENTION(int16, int16, 7), FOR_FEW_ROWS},
#endif
};
