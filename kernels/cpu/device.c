/* The CPU as a device: its memory, its failure and its table of ops. One thread at a time. */
#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/format.h"
#include "kernels/cpu/host_memory.h"
#include "kernels/quantised_seed.h"

enum { MAPPING_HEADER_BYTES = 4096 }; /* holds the mapping's length, and keeps what follows on a page boundary */

void cpu_fail(struct device *device, const char *format, ...)
{
    if (device->failure[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(device->failure, sizeof device->failure, format, arguments);
    va_end(arguments);
}

static void *allocate(struct device *device, size_t bytes)
{
    (void)device;
    size_t length = MAPPING_HEADER_BYTES + bytes;
    if (length < bytes)
        return NULL;
    size_t *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    madvise(mapping, length, MADV_HUGEPAGE); /* a step streams through more pages than the TLB holds */
    *mapping = length;
    return (char *)mapping + MAPPING_HEADER_BYTES;
}

static void release(struct device *device, void *memory)
{
    (void)device;
    if (!memory)
        return;
    size_t *mapping = (size_t *)((char *)memory - MAPPING_HEADER_BYTES);
    munmap(mapping, *mapping);
}

static const struct vector_ops *fastest_vector_ops(void)
{
    if (vector_avx512())
        return vector_avx512();
    return vector_avx2() ? vector_avx2() : &vector_portable;
}

static enum open_status open_device(struct device **opened, int index, bool portable,
                                    char message[DEVICE_MESSAGE_BYTES])
{
    (void)index; /* any number of ranks share the CPU */
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        (void)snprintf(message, DEVICE_MESSAGE_BYTES, "out of memory");
        return OPEN_FAILED;
    }
    device->vector = portable ? &vector_portable : fastest_vector_ops();
    device->threads = omp_get_max_threads();
    (void)snprintf(device->description, sizeof device->description, "CPU (%d thread%s, %s)", device->threads,
                   device->threads == 1 ? "" : "s", device->vector->name);
    *opened = device;
    return OPEN_OK;
}

static void close_device(struct device *device)
{
    release(device, device->normed);
    release(device, device->mixture_space);
    release(device, device->candidates);
    free(device->addends);
    free(device);
}

static const char *describe(struct device *device)
{
    return device->description;
}

static void measure_memory(struct device *device, size_t *free_bytes, size_t *total_bytes)
{
    (void)device;
    *free_bytes = host_memory_available("");
    *total_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

static size_t normed_floats(const struct workload *workload)
{
    return (size_t)(workload->rows > workload->logit_rows ? workload->rows : workload->logit_rows) * workload->hidden;
}

static size_t candidate_bytes(const struct device *device, const struct workload *workload)
{
    return sizeof(struct candidate) * device->threads * workload->vocab_size;
}

static size_t workspace_bytes(struct device *device, const struct workload *workload)
{
    return normed_floats(workload) * sizeof(float) + cpu_mixture_bytes(workload) + candidate_bytes(device, workload);
}

static bool reserve(struct device *device, const struct workload *workload, char warning[DEVICE_MESSAGE_BYTES])
{
    (void)warning;
    device->normed = allocate(device, normed_floats(workload) * sizeof(float));
    device->candidates = allocate(device, candidate_bytes(device, workload));
    device->mixture_space = allocate(device, cpu_mixture_bytes(workload));
    if (!device->normed || !device->mixture_space || !device->candidates) {
        cpu_fail(device, "no room for a workspace of %zu bytes", workspace_bytes(device, workload));
        return false;
    }
    device->normed_floats = normed_floats(workload);
    device->mixture_bytes = cpu_mixture_bytes(workload);
    device->vocab_size = workload->vocab_size;
    return true;
}

static void copy(struct device *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    if (bytes)
        memcpy(to, from, bytes);
}

static void copy_rows(struct device *device, const struct row_copy *rows)
{
    for (int row = 0; row < rows->rows; row++)
        copy(device, (char *)rows->to + row * rows->to_stride, (const char *)rows->from + row * rows->from_stride,
             rows->width);
}

static void transfer(struct device *device, const struct transfer *transfers, int count)
{
    for (int i = 0; i < count; i++)
        copy(device, transfers[i].to, transfers[i].from, transfers[i].bytes);
    device->transfers_done++;
}

static uint64_t transfers_done(struct device *device)
{
    return device->transfers_done;
}

static void fill(struct device *device, void *to, int byte, size_t bytes)
{
    (void)device;
    memset(to, byte, bytes);
}

static void fill_random(struct device *device, void *to, enum format format, size_t count, struct noise_window window)
{
#pragma omp parallel for num_threads(cpu_threads_for(device, count))
    for (size_t i = 0; i < count; i++) {
        if (!format_is_quantised(format))
            format_store(to, format, i, noise_in_window(&window, i));
        else if (i % OCTET == 0)
            quantised_seed(to, format, &window, i);
    }
}

/* One load brings a whole cache line, and a core keeps more lines in flight when it follows several streams. */
static void read_memory(struct device *device, const void *memory, size_t bytes)
{
    enum { STREAMS = 8 };
    size_t stream_bytes = bytes / STREAMS;
#pragma omp parallel for num_threads(device->threads)
    for (size_t offset = 0; offset < stream_bytes; offset += CACHE_LINE_BYTES) {
        for (size_t stream = 0; stream < STREAMS; stream++)
            (void)((const volatile char *)memory)[stream * stream_bytes + offset];
    }
}

static void signal_fence(struct device *device, int fence)
{
    (void)device;
    (void)fence;
}

static enum fence_status poll_fence(struct device *device, int fence)
{
    (void)fence;
    return device->failure[0] ? FENCE_FAILED : FENCE_REACHED;
}

static const char *failure(struct device *device)
{
    return device->failure[0] ? device->failure : NULL;
}

const struct ops cpu_ops = {
    .name = "cpu",
    .activation_format = FORMAT_F32,
    .matrix_format = {FORMAT_F32, FORMAT_F16, FORMAT_BF16},

    .open = open_device,
    .close = close_device,
    .describe = describe,
    .memory = measure_memory,
    .workspace_bytes = workspace_bytes,
    .join = cpu_join,
    .reserve = reserve,

    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate,
    .release_staging = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .copy_rows = copy_rows,
    .transfer = transfer,
    .transfers_done = transfers_done,
    .fill = fill,
    .fill_random = fill_random,
    .round_matrix = cpu_round_matrix,
    .read = read_memory,

    .signal = signal_fence,
    .poll = poll_fence,
    .failure = failure,

    .begin = cpu_begin,
    .open_round = cpu_open_round,
    .deltanet_save = cpu_deltanet_save,
    .deltanet_restore = cpu_deltanet_restore,
    .ngram_copy = cpu_ngram_copy,
    .embed = cpu_embed,
    .linear = cpu_linear,
    .mixture = cpu_mixture,
    .blend = cpu_blend,
    .ngram_embed = cpu_ngram_embed,
    .ngram_add = cpu_ngram_add,
    .deltanet_prefill = cpu_deltanet_prefill,
    .deltanet_decode = cpu_deltanet_decode,
    .attention_prefill = cpu_attention_prefill,
    .attention_decode = cpu_attention_decode,
    .deltanet_verify = cpu_deltanet_verify,
    .attention_store = cpu_attention_store,
    .sparse_prefill = cpu_sparse_prefill,
    .sparse_decode = cpu_sparse_decode,
    .sparse_store = cpu_sparse_store,
    .pair = cpu_pair,
    .pair_streams = cpu_pair_streams,
    .accept = cpu_accept,
    .select = cpu_select,
    .sample = cpu_sample,
    .nominate = cpu_nominate,
    .elect = cpu_elect,
    .score = cpu_score,
    .all_reduce = cpu_all_reduce,
    .all_gather = cpu_all_gather,
};
