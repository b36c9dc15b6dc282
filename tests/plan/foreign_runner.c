/* Runs the launches in a job file against a shared object, and writes the job's memory back.
   It is built for another architecture and run under qemu-user.

   The file is 64-bit words: the memory's offset in the file and the number of launches; for each
   launch its name (64 bytes), tasks, scratch offset, buffer count, size count, the buffers' offsets
   and the sizes; and then the memory. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void (*kernel)(void *const *, const int64_t *, int64_t, void *);

static int never_stop(void *context) { return 0; }

int main(int count, char **arguments) {
    void *library = count == 3 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    int file = open(arguments[2], O_RDWR);
    int64_t *word = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *memory = (char *)word + word[0];
    int64_t launches = word[1];
    for (word += 2; launches--;) {
        kernel run = (kernel)dlsym(library, (char *)word);
        int64_t tasks = word[8], scratch = word[9], buffer_count = word[10], size_count = word[11];
        void *buffers[buffer_count];
        for (int64_t i = 0; i < buffer_count; i++) buffers[i] = memory + word[12 + i];
        int64_t passed[size_count + 2], *sizes = passed + 2;
        sizes[-1] = (intptr_t)never_stop;
        for (int64_t i = 0; i < size_count; i++) sizes[i] = word[12 + buffer_count + i];
        for (int64_t task = 0; task < tasks; task++) run(buffers, sizes, task, memory + scratch);
        word += 12 + buffer_count + size_count;
    }
    return 0;
}
