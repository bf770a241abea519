// The AllReduce op, for ranks that share memory. It keeps a tensor-parallel step inside one session.
//
//   shared memory   | is_abandoned | rank 0's Mailbox | rank 1's Mailbox | ...
//
// In a round, each rank posts a chunk of its numbers, and then adds up everyone's in rank order, so all get
// the same bits. Rounds use a mailbox's two slots in turn: nobody can be two rounds ahead of a rank that
// still reads.
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <time.h>

#include "op.h"
#include "vector.h"

enum { CHUNK = 1 << 14, SPINS = 4096 };
// A rank that has waited this long sleeps between its looks.
static const double PATIENCE_SECONDS = 2e-3;
static const struct timespec NAP = {.tv_nsec = 50000};

typedef struct {
    size_t tensor_count;
    alignas(CACHE_LINE) float numbers[CHUNK];
} Slot;

typedef struct {
    alignas(CACHE_LINE) atomic_size_t rounds_posted;
    Slot slots[2];
} Mailbox;

typedef struct {
    atomic_bool is_abandoned;
    Mailbox mailboxes[];
} SharedMemory;

// One rank's end, as in all_reduce.py.
typedef struct {
    SharedMemory *memory;
    size_t rank, ranks;
    double timeout;
    size_t calls, bytes_sent;
    // The rank that missed the timeout, or -1.
    ptrdiff_t late_rank;
} Link;

// onnxruntime runs a node on the thread that runs its session, which is the rank's own.
static _Thread_local Link *attached;

EXPORT void attach_link(Link *link) { attached = link; }

EXPORT size_t shared_memory_bytes(size_t ranks) { return sizeof(SharedMemory) + ranks * sizeof(Mailbox); }

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool wait_for(Call *call, Link *link, size_t rank, size_t round) {
    const atomic_size_t *posted = &link->memory->mailboxes[rank].rounds_posted;
    for (size_t spin = 0; spin < SPINS; spin++) {
        if (*posted >= round) {
            return true;
        }
    }
    for (double start = seconds(); *posted < round;) {
        double waited = seconds() - start;
        link->late_rank = waited > link->timeout ? (ptrdiff_t)rank : -1;
        if (!require(call, link->late_rank < 0 && !link->memory->is_abandoned, "a rank did not arrive")) {
            return false;
        }
        // There may be more ranks than cores.
        waited < PATIENCE_SECONDS ? sched_yield() : nanosleep(&NAP, NULL);
    }
    return true;
}

static void reduce_chunk(Call *call, Link *link, const Tensor *x, size_t first, float *restrict sums) {
    Mailbox *mailboxes = link->memory->mailboxes, *own = &mailboxes[link->rank];
    size_t round = own->rounds_posted + 1, count = min_size(CHUNK, x->count - first);
    own->slots[round % 2].tensor_count = x->count;
    for (size_t i = 0; i < count; i++) {
        own->slots[round % 2].numbers[i] = ((const float *)x->data)[first + i];
    }
    own->rounds_posted = round;
    for (size_t rank = 0; rank < link->ranks; rank++) {
        const Slot *slot = &mailboxes[rank].slots[round % 2];
        if (!wait_for(call, link, rank, round) ||
            !require(call, slot->tensor_count == x->count, "the ranks' tensors differ in size")) {
            return;
        }
        for (size_t i = 0; i < count; i++) {
            sums[first + i] = rank == 0 ? slot->numbers[i] : sums[first + i] + slot->numbers[i];
        }
    }
}

static void run(Call *call) {
    Link *link = attached;
    Tensor x = input(call, 0);
    float *y = output(call, 0, &x);
    if (!require(call, link, "no ranks are attached")) {
        return;
    }
    // An empty tensor takes a round too, in which the sizes are compared.
    for (size_t first = 0; (first == 0 || first < x.count) && !call->failure; first += CHUNK) {
        reduce_chunk(call, link, &x, first, y);
    }
    if (!call->failure) {
        link->calls++;
        // As Collective.bytes_sent counts it.
        link->bytes_sent += 2 * (link->ranks - 1) * x.count * sizeof(float) / link->ranks;
    }
}

// AllReduce(x, earlier): the sum of every rank's x. `earlier` is not read. It is the last AllReduce's result,
// which makes every rank run them in one order.
const Op all_reduce_op = {
    .name = "AllReduce",
    .input_count = 2,
    .inputs = {FLOAT32, FLOAT32},
    .output_count = 1,
    .outputs = {FLOAT32},
    .run = run,
};
