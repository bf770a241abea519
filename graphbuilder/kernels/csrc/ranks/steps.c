// The ops that open and close a step of a packed rank. The ranks first make sure that they belong together.
#include <stdio.h>

#include "library.h"
#include "link.h"

// What each rank tells the others before a step, and when it exits.
typedef struct {
    int64_t library, is_leaving;
    // Whose graph it has opened, and a digest of its tokens.
    uint64_t graph_rank, tokens;
} Greeting;

typedef struct {
    size_t rank, ranks;
} Attributes;

static void read_attributes(const OrtKernelInfo *node, void *attributes) {
    *(Attributes *)attributes = (Attributes){size_attribute(node, "rank"), size_attribute(node, "ranks")};
}

// FNV-1a, a number at a time.
static uint64_t digest(const Tensor *tokens) {
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < tokens->count; i++) {
        hash = (hash ^ ((const uint64_t *)tokens->data)[i]) * 0x100000001B3;
    }
    return hash;
}

// Everyone's greeting, to be freed with `release`.
static Greeting *greet(Call *call, Link *link, Greeting own, const char *label) {
    snprintf(link->label, sizeof link->label, "%s", label);
    Greeting *greetings = allocate(call, link->ranks, sizeof(Greeting));
    if (!greetings) {
        return NULL;
    }
    tell_everyone(call, link, &own, sizeof own, greetings);
    for (size_t rank = 0; rank < link->ranks && !call->failure; rank++) {
        if (greetings[rank].is_leaving != own.is_leaving) {
            fail(call, "rank %zu has ended, while rank %zu runs another step",
                 own.is_leaving ? link->rank : rank, own.is_leaving ? rank : link->rank);
        }
    }
    return greetings;
}

void say_goodbye(Call *call, Link *link) {
    release(greet(call, link, (Greeting){.is_leaving = true}, "its exit"));
}

// Every rank finds the same fault, so each can return it to its host.
static void compare(Call *call, const Link *link, const Greeting *greetings, size_t ranks) {
    for (size_t rank = 0; rank < link->ranks; rank++) {
        if (greetings[rank].library != greetings[0].library) {
            fail(call, "rank %zu holds another packed folder than rank 0; copy one folder to every host",
                 rank);
        }
    }
    if (link->ranks != ranks) {
        fail(call, "the graph is for %zu ranks, but MPI started %zu; use mpiexec -n %zu", ranks, link->ranks,
             ranks);
    }
    for (size_t rank = 0; rank < link->ranks; rank++) {
        if (greetings[rank].graph_rank != rank) {
            fail(call, "rank %zu has opened the graph of rank %zu", rank, (size_t)greetings[rank].graph_rank);
        } else if (greetings[rank].tokens != greetings[0].tokens) {
            fail(call, "rank %zu was given other tokens than rank 0; ranks that sample need the same seed",
                 rank);
        }
    }
}

static void write_token(Call *call) {
    int64_t *token = output(call, 0, &(Tensor){.rank = 1, .dims = {1}});
    if (token) {
        *token = 0;
    }
}

static void begin_step(Call *call) {
    const Attributes *attributes = call->attributes;
    Link *link = current_link(call);
    if (!link) {
        return;
    }
    Tensor tokens = input(call, 0);
    Greeting own = {.library = contents.id, .graph_rank = attributes->rank, .tokens = digest(&tokens)};
    require(call, !link->is_in_step, "its last step failed, or is still running on another thread");
    link->is_in_step = true;
    Greeting *greetings = greet(call, link, own, "the start of a step");
    write_token(call);
    end_job_on_failure(call, link);
    if (!call->failure) {
        compare(call, link, greetings, attributes->ranks);
        link->is_in_step = !call->failure;
    }
    release(greetings);
}

static void end_step(Call *call) {
    Link *link = current_link(call);
    if (link) {
        link->is_in_step = false;
        write_token(call);
    }
}

// BeginStep(tokens) gives the first collective its `earlier`.
const Op begin_step_op = {
    .name = "BeginStep",
    .input_count = 1,
    .inputs = {INT64},
    .output_count = 1,
    .outputs = {INT64},
    .attribute_bytes = sizeof(Attributes),
    .read_attributes = read_attributes,
    .run = begin_step,
};

// EndStep(earlier) follows the last collective.
const Op end_step_op = {
    .name = "EndStep",
    .input_count = 1,
    .inputs = {INT64},
    .output_count = 1,
    .outputs = {INT64},
    .run = end_step,
};
