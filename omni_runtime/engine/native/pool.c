// Threads and memory.
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    Work *work;
    const void *job;
    int count, grain;
    atomic_int next;
} Loop;

static void take_work(void *argument) {
    Loop *loop = argument;
    for (int first; (first = atomic_fetch_add(&loop->next, loop->grain)) < loop->count;)
        for (int index = first; index < min(first + loop->grain, loop->count); index++)
            loop->work(loop->job, index);
}

void parallel_for(const Pool *pool, int count, int grain, Work *work, const void *job) {
    Loop loop = {work, job, count, grain, 0};
    // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
    if (pool->launch && pool->threads > 1 && count > grain)
        pool->launch(take_work, &loop, pool->threads, 0);
    else
        take_work(&loop);
}

void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, 64, bytes ? bytes : 1) ? NULL : memory;
}
