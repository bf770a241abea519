// The MatMul op, and how a product is shared among threads. matmul.h has the layout of the weights.
#include "matmul.h"

#include <stdlib.h>

enum {
    // With more tiles than this, arithmetic is the limit and not memory.
    FEW_TILES = 3,
    // A task that is bound by arithmetic takes this many rows, so that they stay in the cache.
    TASK_ROWS = 264,
    // A task that is bound by memory reads at least this much, since each one starts its streams cold.
    TASK_BYTES = 1 << 20,
};

// One matrix's part in a product.
typedef struct {
    const Matrix *matrix;
    size_t tiles, first_output;
    uint8_t *activations;
    // Its tasks form a grid, over runs of panels and runs of rows.
    size_t panel_runs, row_runs;
} Part;

typedef struct {
    Call *call;
    const float *x;
    float *y;
    size_t rows, width, part_count;
    Part parts[MAX_MATRICES];
} Product;

bool open_matrix(Call *call, const Tensor *packed, Matrix *matrix) {
    if (!require(call, packed->type == UINT8 && packed->count >= sizeof(Header), "weights are missing")) {
        return false;
    }
    const Header *header = memcpy(&matrix->header, packed->data, sizeof(Header));
    if (!require(call, header->format <= FLOAT16_WEIGHTS && header->block_inputs && header->inputs,
                 "the packed weights have no known format")) {
        return false;
    }
    matrix->kernel = header->format <= INT8_WEIGHTS ? &integer_kernel : &half_kernel;
    matrix->panels = divide_up(header->outputs, PANEL);
    matrix->blocks = divide_up(header->inputs, header->block_inputs);
    matrix->data = (const uint8_t *)packed->data + sizeof(Header);
    if (!require(call, matrix->kernel->measure(matrix), "the packed weights have a wrong block size")) {
        return false;
    }
    matrix->panel_bytes = PANEL_HEAD_BYTES + matrix->blocks * matrix->block_bytes;
    size_t bytes;
    bool overflows = __builtin_mul_overflow(matrix->panels * header->stack, matrix->panel_bytes, &bytes);
    return require(call, !overflows && bytes > 0 && bytes == packed->count - sizeof(Header),
                   "the packed weights do not have the size that their header states");
}

Matrix matrix_in_stack(const Matrix *stack, size_t index) {
    Matrix matrix = *stack;
    matrix.data += index * stack->panels * stack->panel_bytes;
    return matrix;
}

static size_t first_row_of(const Part *part, size_t tile) { return tile * part->matrix->kernel->tile_rows; }

static size_t rows_of(const Product *product, const Part *part, size_t tile) {
    return min_size(part->matrix->kernel->tile_rows, product->rows - first_row_of(part, tile));
}

static void *activations_of(const Part *part, size_t tile) {
    return part->activations + first_row_of(part, tile) * part->matrix->row_bytes;
}

static void prepare_tile(void *job, size_t tile) {
    const Product *product = job;
    for (const Part *part = product->parts; part < product->parts + product->part_count; part++) {
        if (tile < part->tiles) {
            const float *x = product->x + first_row_of(part, tile) * part->matrix->header.inputs;
            part->matrix->kernel->prepare(part->matrix, x, rows_of(product, part, tile),
                                          activations_of(part, tile));
        }
    }
}

static void write_outputs(const Product *product, const Part *part, size_t panel, size_t tile,
                          const Sums *sums) {
    const uint8_t *scales = part->matrix->data + panel * part->matrix->panel_bytes;
    const uint8_t *biases = scales + sizeof(float[PANEL]);
    size_t count = min_size(PANEL, part->matrix->header.outputs - panel * PANEL);
    float *y = product->y + first_row_of(part, tile) * product->width + part->first_output + panel * PANEL;
    for (size_t row = 0, rows = rows_of(product, part, tile); row < rows; row++, y += product->width) {
        float spare[PANEL], *to = count == PANEL ? y : spare;
        UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
            size_t at = v * sizeof(vfloat);
            store(to + v * LANES, multiply_add(sums->rows[row][v], load(scales + at), load(biases + at)));
        }
        if (count < PANEL) {
            memcpy(y, spare, count * sizeof(float));
        }
    }
}

static const uint8_t *blocks_of(const Matrix *matrix, size_t panel) {
    return matrix->data + panel * matrix->panel_bytes + PANEL_HEAD_BYTES;
}

// For few rows: cuts the panels into STREAMS runs, and walks through all of them at once.
static void stream_panels(const Product *product, const Part *part, size_t first, size_t end) {
    const Matrix *matrix = part->matrix;
    size_t run = divide_up(end - first, STREAMS);
    for (size_t panel = first; panel < first + run; panel++) {
        Panels panels = {.blocks = blocks_of(matrix, panel),
                         .count = divide_up(end - panel, run),
                         .stride = run * matrix->panel_bytes};
        for (size_t tile = 0; tile < part->tiles; tile++) {
            Sums sums[STREAMS];
            matrix->kernel->multiply(matrix, panels, activations_of(part, tile), rows_of(product, part, tile),
                                     sums);
            for (size_t i = 0; i < panels.count; i++) {
                write_outputs(product, part, panel + i * run, tile, &sums[i]);
            }
        }
    }
}

// For many rows: each panel stays in the cache while the tiles pass by.
static void sweep_panels(const Product *product, const Part *part, size_t first, size_t end, size_t row_run) {
    const Matrix *matrix = part->matrix;
    bool unpacks = matrix->header.format == INT4_WEIGHTS;
    uint8_t *unpacked = unpacks ? allocate(product->call, 2, matrix->panel_bytes) : NULL;
    for (size_t panel = first; panel < end && (unpacked || !unpacks); panel++) {
        Panels panels = {
            .blocks = unpacks ? unpacked : blocks_of(matrix, panel), .count = 1, .is_unpacked = unpacks};
        if (unpacks) {
            unpack_int4(matrix, blocks_of(matrix, panel), unpacked);
        }
        size_t end_tile = part->tiles * (row_run + 1) / part->row_runs;
        for (size_t tile = part->tiles * row_run / part->row_runs; tile < end_tile; tile++) {
            Sums sums;
            matrix->kernel->multiply(matrix, panels, activations_of(part, tile), rows_of(product, part, tile),
                                     &sums);
            write_outputs(product, part, panel, tile, &sums);
        }
    }
    free(unpacked);
}

// Tasks are dealt to the parts in turn. onnxruntime gives each thread a run of tasks, and so a share of each.
static void multiply_task(void *job, size_t task) {
    const Product *product = job;
    const Part *part = &product->parts[task % product->part_count];
    size_t place = task / product->part_count;
    size_t panel_run = place % part->panel_runs, row_run = place / part->panel_runs;
    size_t first = part->matrix->panels * panel_run / part->panel_runs;
    size_t end = part->matrix->panels * (panel_run + 1) / part->panel_runs;
    if (row_run >= part->row_runs) {
        return;
    }
    if (part->tiles <= FEW_TILES) {
        stream_panels(product, part, first, end);
    } else {
        sweep_panels(product, part, first, end, row_run);
    }
}

static Part plan_part(Call *call, const Matrix *matrix, size_t rows, size_t first_output) {
    Part part = {.matrix = matrix, .first_output = first_output, .row_runs = divide_up(rows, TASK_ROWS)};
    part.tiles = divide_up(rows, matrix->kernel->tile_rows);
    part.activations = allocate(call, rows, matrix->row_bytes);
    size_t tasks_by_memory =
        round_up(divide_up(matrix->panels * matrix->panel_bytes, TASK_BYTES), call->threads);
    part.panel_runs =
        min_size(matrix->panels, part.tiles <= FEW_TILES ? tasks_by_memory : 32 * call->threads);
    return part;
}

void matmul(Call *call, const Matrix *matrices, size_t count, const float *x, size_t rows, float *y) {
    Product product = {.call = call, .x = x, .y = y, .rows = rows, .part_count = count};
    size_t tiles = 0, tasks = 0;
    for (size_t i = 0; i < count; i++) {
        Part part = product.parts[i] = plan_part(call, &matrices[i], rows, product.width);
        product.width += matrices[i].header.outputs;
        tiles = max_size(tiles, part.tiles);
        tasks = max_size(tasks, part.panel_runs * part.row_runs);
    }
    parallel_for(call, tiles, prepare_tile, &product);
    parallel_for(call, tasks * count, multiply_task, &product);
    for (size_t i = 0; i < count; i++) {
        free(product.parts[i].activations);
    }
}

static void run(Call *call) {
    Tensor x = input(call, 0), y = x;
    if (!require(call, x.rank > 0, "x has no axes")) {
        return;
    }
    Matrix matrices[MAX_MATRICES];
    size_t count = 0, inputs = x.dims[x.rank - 1];
    y.dims[x.rank - 1] = 0;
    for (; count < MAX_MATRICES; count++) {
        Tensor packed = input(call, 1 + count);
        if (count > 0 && !is_given(&packed)) {
            break;
        }
        if (!open_matrix(call, &packed, &matrices[count]) ||
            !require(call, matrices[count].header.inputs == inputs, "x does not have the weights' width")) {
            return;
        }
        y.dims[x.rank - 1] += matrices[count].header.outputs;
    }
    y.data = output(call, 0, &y);
    if (x.count > 0) {
        matmul(call, matrices, count, x.data, x.count / inputs, y.data);
    }
}

// MatMul(x, packed...): x times each matrix, with the results joined along the last axis.
const Op matmul_op = {
    .name = "MatMul",
    .input_count = 1 + MAX_MATRICES,
    .inputs = {FLOAT32, UINT8, UINT8, UINT8, UINT8},
    .output_count = 1,
    .outputs = {FLOAT32},
    .run = run,
};
