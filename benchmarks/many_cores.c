// Stands in for onnxruntime's threads: it runs a loop's tasks in turn, times each, and schedules them on paper.
#include "op.h"
#include "system.h"

enum { THREADS = 64 };

// The seconds of all tasks, and what they would take if each went to the thread that is free first.
EXPORT double task_seconds, scheduled_seconds;

static OrtStatus *time_tasks(const OrtKernelContext *context, void (*task)(void *, size_t), size_t count,
                             size_t batches, void *job) {
    double busy_until[THREADS] = {0}, end = 0;
    for (size_t index = 0; index < count; index++) {
        double *first_free = busy_until;
        for (double *each = busy_until; each < busy_until + THREADS; each++) {
            first_free = *each < *first_free ? each : first_free;
        }
        double start = seconds();
        task(job, index);
        double taken = seconds() - start;
        task_seconds += taken;
        *first_free += taken;
        end = *first_free > end ? *first_free : end;
    }
    scheduled_seconds += end;
    return NULL;
}

Call start_call(OrtKernelContext *context, const void *attributes, ThreadCensus *census) {
    static OrtApi timed;
    if (api != &timed) {
        timed = *api;
        timed.KernelContext_ParallelFor = time_tasks;
        api = &timed;
    }
    return (Call){.context = context, .attributes = attributes, .threads = THREADS};
}
