/* Calls a library's kernel in a loop, so that no Python is timed. */
#include <omp.h>
#include <stdlib.h>

typedef int (*task)(int id, int count, void *closure);

int repeat_export(int (*call)(void *, void *, void *), void *arrays, void *sizes, int count) {
    int status = 0;
    while (count--) status |= call(arrays, sizes, NULL);
    return status;
}

static int on_openmp(task work, void *closure, int wanted) {
#pragma omp parallel
    work(omp_get_thread_num(), omp_get_num_threads(), closure);
    return 0;
}

/* AKG's kernels take threads and memory from their first slot, which MindSpore fills. */
void repeat_akg(void (*kernel)(void **), void **slots, int count) {
    void *host[] = {on_openmp, malloc, free, NULL};
    slots[0] = host;
    while (count--) kernel(slots);
}
