/* Calls any exported kernel: caller LIBRARY FUNCTION ARRAYS BYTES... SIZES...

   The arrays come from the standard input and go back to the standard output. Each ends at a page
   that may not be touched. The exit status is the kernel's. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static char *guarded(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE), span = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, span + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + page, span, PROT_READ | PROT_WRITE);
    return start + page + span - bytes;
}

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    int (*call)(void **, int64_t *, void *) = library ? dlsym(library, words[2]) : NULL;
    if (!call) {
        fprintf(stderr, "%s\n", dlerror());
        return 100;
    }
    int array_count = atoi(words[3]);
    void *arrays[count];
    int64_t numbers[count];
    for (int k = 4; k < count; k++) numbers[k - 4] = atoll(words[k]);
    for (int k = 0; k < array_count; k++) {
        arrays[k] = guarded(numbers[k]);
        if (fread(arrays[k], 1, numbers[k], stdin) != (size_t)numbers[k]) return 101;
    }
    int status = call(arrays, numbers + array_count, NULL);
    for (int k = 0; k < array_count; k++) fwrite(arrays[k], 1, numbers[k], stdout);
    return status;
}
