// Cuts an attention problem into tasks for the threads, and merges their partial results.
//
// A row's result does not depend on its block, and a sequence's splits depend on that sequence alone. So
// neither its batch nor the number of threads can change its result.
#include <float.h>
#include <stdatomic.h>

#include "elementary.h"
#include "micro_kernels.h"

enum {
    // A block loads each tile once, so larger ones load less.
    MAX_BLOCK_ROWS = 11 * BAND_ROWS,
    BLOCKS_PER_THREAD = 4,
    // A head of up to so many rows is one block, whose keys are split. A mask too is known for blocks this
    // small.
    SHORT_ROWS = 3 * BAND_ROWS,
    // A sequence's splits make about so many tasks.
    WANTED_TASKS = 128,
    MAX_SPLITS = 32,
    MIN_SPLIT_TILES = 4,
    // One mask may serve every job, so its tiles are dealt out to so many tasks.
    MASK_PARTS = 8,
};

// A block of rows, its keys in tiles, and the partial results of its splits.
typedef struct {
    RowBlock block;
    Span keys;
    size_t splits;
    atomic_size_t unfinished;
    Partial *partials;
} Job;

typedef struct {
    Job *job;
    size_t split;
} Task;

typedef struct {
    const Attention *attention;
    size_t block_rows, job_count, key_tiles;
    // The KV heads of one run of rows are consecutive.
    Job *jobs;
    // Each task has a partial result.
    Task *tasks;
    Partial *partials;
    // [job, tile]: the block mask. The jobs of one run of rows share one, unless it differs by head.
    // As much scratch follows it.
    bool *shows_tile, has_block_mask, mask_differs_by_head;
} Plan;

static size_t choose_block_rows(const Attention *attention) {
    size_t rows = 0;
    for (size_t sequence = 0; sequence < attention->batch; sequence++) {
        rows += rows_per_head(attention, sequence) * attention->kv_heads;
    }
    size_t share = round_up(rows / (BLOCKS_PER_THREAD * attention->call->threads) + 1, BAND_ROWS);
    return min_size(share, attention->mod ? SHORT_ROWS : MAX_BLOCK_ROWS);
}

static size_t blocks_per_head(const Plan *plan, size_t sequence) {
    if (plan->attention->chosen.count > 0) {
        // Each query has keys of its own.
        return plan->attention->sequences[sequence].queries;
    }
    size_t rows = rows_per_head(plan->attention, sequence);
    return divide_up(rows, rows <= SHORT_ROWS ? SHORT_ROWS : plan->block_rows);
}

// Few rows read a cache of floats faster than they could round it.
const AttentionKernel *choose_kernel(const Attention *attention, size_t rows) {
    bool has_codes = attention->k.type == INT16 || attention->k.type == INT8;
    if (!attention->is_narrow || (!has_codes && rows < BAND_ROWS)) {
        return &micro_kernels->exact_attention;
    }
    const AttentionKernel *kernel = micro_kernels->narrow_attention;
    while (rows < kernel->least_rows) {
        kernel++;
    }
    return kernel;
}

static void list_jobs(Plan *plan) {
    const Attention *attention = plan->attention;
    size_t group = group_size(attention), index = 0;
    for (size_t sequence = 0; sequence < attention->batch; sequence++) {
        // From the end, since under a causal mask the last rows take longest.
        for (size_t runs = blocks_per_head(plan, sequence), run = runs; run-- > 0;) {
            size_t rows = rows_per_head(attention, sequence);
            bool has_chosen = attention->chosen.count > 0;
            size_t each = has_chosen ? group : round_up(divide_up(rows, runs), BAND_ROWS);
            const AttentionKernel *kernel = choose_kernel(attention, has_chosen ? group : rows);
            size_t first = run * each, end = min_size(first + each, rows);
            Span keys = {keys_in_reach(attention, sequence, first / group).first / KEY_TILE * KEY_TILE,
                         keys_in_reach(attention, sequence, (end - 1) / group).end};
            for (size_t kv_head = 0; kv_head < attention->kv_heads; kv_head++, index++) {
                size_t owner = plan->mask_differs_by_head ? index : index - kv_head;
                const bool *mask = plan->has_block_mask ? plan->shows_tile + owner * plan->key_tiles : NULL;
                RowBlock block = {sequence, kv_head, first, end - first, kernel, mask};
                plan->jobs[index] = (Job){.block = block, .keys = keys};
            }
        }
    }
}

// Whether a test must answer alike for two rows.
static bool have_same_operands(const Mod *mod, const MaskTest *test, const Operand *a, const Operand *b) {
    for (size_t i = 0; i < mod->operand_count; i++) {
        OperandSpec spec = mod->operands[i];
        bool is_same =
            a[i].data == b[i].data ||
            (spec.kind == SAME_FOR_ALL_KEYS && memcmp(a[i].data, b[i].data, element_bytes(spec.type)) == 0);
        if (test->operands >> i & 1 && !is_same) {
            return false;
        }
    }
    return true;
}

static bool shows_tiles(const MaskTest *test, const Operand *operands, const Job *job, Span tiles) {
    return test->shows_any(operands, tiles.first * KEY_TILE, min_size(tiles.end * KEY_TILE, job->keys.end));
}

// Hides those of these tiles in which the test shows no key to any of the job's rows. `unseen` is scratch.
static void hide_tiles(const Attention *attention, const MaskTest *test, const Job *job, Span tiles,
                       bool *shows, bool *unseen) {
    const RowBlock *block = &job->block;
    size_t group = group_size(attention);
    Operand rows[2][MAX_OPERANDS];
    memcpy(unseen + tiles.first, shows + tiles.first, tiles.end - tiles.first);
    for (size_t i = 0, row = block->first_row; i < block->rows; i++, row++) {
        Operand *operands = rows[i % 2];
        operands_at(attention, block->sequence, block->kv_head * group + row % group, row / group, operands);
        if (i > 0 && have_same_operands(attention->mod, test, rows[0], rows[1])) {
            continue;
        }
        for (Span run = {tiles.first, tiles.first}; run.first < tiles.end; run.first = ++run.end) {
            while (run.end < tiles.end && unseen[run.end]) {
                run.end++;
            }
            // Most rows show nothing new, which one look at a whole run of tiles can tell.
            bool shows_some = run.end > run.first && shows_tiles(test, operands, job, run);
            for (size_t tile = run.first; shows_some && tile < run.end; tile++) {
                unseen[tile] = !shows_tiles(test, operands, job, (Span){tile, tile + 1});
            }
        }
    }
    for (size_t tile = tiles.first; tile < tiles.end; tile++) {
        shows[tile] &= !unseen[tile];
    }
}

static void fill_block_mask(void *given, size_t index) {
    const Plan *plan = given;
    const Mod *mod = plan->attention->mod;
    const Job *job = &plan->jobs[index / MASK_PARTS];
    if (job->block.kv_head > 0 && !plan->mask_differs_by_head) {
        return;
    }
    size_t first = job->keys.first / KEY_TILE, tiles = divide_up(job->keys.end, KEY_TILE) - first;
    size_t part = index % MASK_PARTS;
    Span own = {first + tiles * part / MASK_PARTS, first + tiles * (part + 1) / MASK_PARTS};
    bool *shows = plan->shows_tile + index / MASK_PARTS * plan->key_tiles;
    memset(shows + own.first, true, own.end - own.first);
    for (size_t i = 0; i < MAX_TESTS && mod->tests[i].shows_any && own.end > own.first; i++) {
        hide_tiles(plan->attention, &mod->tests[i], job, own, shows,
                   shows + plan->job_count * plan->key_tiles);
    }
}

// Narrows a job's keys to what its mask shows, and decides how many ways to split them.
static void split_job(const Attention *attention, Job *job) {
    Span tiles = {job->keys.first / KEY_TILE, divide_up(job->keys.end, KEY_TILE)};
    const bool *shows = job->block.shows_tile;
    while (shows && tiles.first < tiles.end && !shows[tiles.first]) {
        tiles.first++;
    }
    while (shows && tiles.first < tiles.end && !shows[tiles.end - 1]) {
        tiles.end--;
    }
    job->keys.end = min_size(job->keys.end, tiles.end * KEY_TILE);
    job->keys.first = min_size(job->keys.end, tiles.first * KEY_TILE);
    bool is_short = rows_per_head(attention, job->block.sequence) <= SHORT_ROWS;
    size_t wanted = is_short ? min_size(divide_up(WANTED_TASKS, attention->kv_heads), MAX_SPLITS) : 1;
    size_t work = min_size(tiles.end - tiles.first,
                           attention->chosen.count > 0 ? attention->chosen.count / KEY_TILE : SIZE_MAX);
    job->splits = max_size(min_size(wanted, work / MIN_SPLIT_TILES), 1);
    atomic_init(&job->unfinished, job->splits);
}

static void write_row(const Attention *attention, const Job *job, size_t row) {
    const RowBlock *block = &job->block;
    const Partial *partials = job->partials;
    size_t group = group_size(attention), size = attention->v.size, splits = job->splits;
    size_t query = (block->first_row + row) / group;
    size_t head = block->kv_head * group + (block->first_row + row) % group;
    float peak = attention->sinks ? attention->sinks[head] : -FLT_MAX, weights[MAX_SPLITS];
    for (size_t split = 0; split < splits; split++) {
        weights[split] = partials[split].peaks[row];
        peak = weights[split] > peak ? weights[split] : peak;
    }
    for (size_t split = 0; split < splits; split++) {
        weights[split] = exp_of_negative(weights[split] - peak);
    }
    float total = attention->sinks ? exp_of_negative(attention->sinks[head] - peak) : 0;
    for (size_t split = 0; split < splits; split++) {
        total += weights[split] * partials[split].totals[row];
    }
    float *restrict output = vector_at(&attention->output, block->sequence, head, query);
    for (size_t split = 0; split < splits; split++) {
        const float *values = partials[split].values + row * partials[split].width;
        float share = total == 0 ? 0 : weights[split] / total;
        for (size_t i = 0; i < size; i++) {
            output[i] = (split > 0 ? output[i] : 0) + share * values[i];
        }
    }
    for (size_t i = 0; attention->v.channel_scales && i < size; i++) {
        output[i] *= attention->v.channel_scales[block->kv_head * size + i];
    }
    if (attention->gives_log_sum_exp) {
        output[size] = total == 0 ? HIDDEN : peak + logf(total);
    }
}

// Whichever split of a job ends last merges them all.
static void run_task(void *given, size_t index) {
    const Plan *plan = given;
    Job *job = plan->tasks[index].job;
    size_t split = plan->tasks[index].split, tiles = divide_up(job->keys.end - job->keys.first, KEY_TILE);
    Span keys = {job->keys.first + tiles * split / job->splits * KEY_TILE,
                 min_size(job->keys.first + tiles * (split + 1) / job->splits * KEY_TILE, job->keys.end)};
    AttendBlock *attend_block =
        plan->attention->chosen.count > 0 ? attend_to_chosen : micro_kernels->attend_block;
    job->partials[split] = attend_block(plan->attention, &job->block, keys);
    if (atomic_fetch_sub(&job->unfinished, 1) > 1) {
        return;
    }
    for (size_t row = 0; row < job->block.rows && !plan->attention->call->failure; row++) {
        write_row(plan->attention, job, row);
    }
    for (split = 0; split < job->splits; split++) {
        release(job->partials[split].values);
    }
}

static void zero_padding(const Attention *attention) {
    for (size_t sequence = 0; sequence < attention->batch; sequence++) {
        for (size_t query = attention->sequences[sequence].queries; query < attention->queries; query++) {
            for (size_t head = 0; head < attention->heads; head++) {
                memset(vector_at(&attention->output, sequence, head, query), 0,
                       attention->output.size * sizeof(float));
            }
        }
    }
}

static void run_plan(Plan *plan) {
    const Attention *attention = plan->attention;
    list_jobs(plan);
    if (plan->has_block_mask) {
        parallel_for(attention->call, plan->job_count * MASK_PARTS, fill_block_mask, plan);
    }
    size_t count = 0;
    for (Job *job = plan->jobs; job < plan->jobs + plan->job_count && !attention->call->failure; job++) {
        split_job(attention, job);
        count += job->splits;
    }
    plan->tasks = allocate(attention->call, count, sizeof(Task));
    plan->partials = allocate(attention->call, count, sizeof(Partial));
    size_t index = 0;
    for (Job *job = plan->jobs; job < plan->jobs + plan->job_count && !attention->call->failure; job++) {
        job->partials = plan->partials + index;
        for (size_t split = 0; split < job->splits; split++) {
            plan->tasks[index++] = (Task){job, split};
        }
    }
    parallel_for(attention->call, count, run_task, plan);
}

void attend(const Attention *attention) {
    Plan plan = {.attention = attention, .block_rows = choose_block_rows(attention)};
    for (size_t sequence = 0; sequence < attention->batch; sequence++) {
        plan.job_count += blocks_per_head(&plan, sequence) * attention->kv_heads;
        plan.key_tiles = max_size(plan.key_tiles, divide_up(attention->sequences[sequence].keys, KEY_TILE));
    }
    for (size_t i = 0; attention->mod && i < attention->mod->operand_count; i++) {
        bool is_in_mask = (attention->mod->tests[0].operands | attention->mod->tests[1].operands) >> i & 1;
        plan.mask_differs_by_head |= is_in_mask && attention->operands[i].head_stride > 0;
    }
    plan.jobs = allocate(attention->call, plan.job_count, sizeof(Job));
    plan.has_block_mask = attention->mod && attention->chosen.count == 0;
    plan.shows_tile = allocate(attention->call, plan.has_block_mask ? 2 * plan.job_count : 0, plan.key_tiles);
    if (!attention->call->failure) {
        zero_padding(attention);
        run_plan(&plan);
    }
    release(plan.jobs);
    release(plan.tasks);
    release(plan.partials);
    release(plan.shows_tile);
}
