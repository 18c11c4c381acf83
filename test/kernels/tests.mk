# The ops against formulas on the CPU, and the CUDA ops against the CPU's.

KERNEL_BUILD := $(BUILD)/test/kernels
KERNEL_SUPPORT := $(filter-out test/kernels/test_% test/kernels/kernels.c,$(wildcard test/kernels/*.c))
KERNEL_LINKED := $(KERNEL_SUPPORT:%.c=$(BUILD)/%.o) \
	$(filter $(BUILD)/kernels/cpu/%,$(OBJECTS)) $(addprefix $(BUILD)/engine/base/,buffer.o error.o log.o memory.o utf8.o)
KERNEL_CRITERION := $(patsubst %.c,$(BUILD)/%,$(wildcard test/kernels/test_*.c))
KERNEL_TESTS += $(filter-out %/test_gpu,$(KERNEL_CRITERION))
GPU_TESTS += $(KERNEL_BUILD)/test_gpu
COMPUTE_SANITIZER ?= $(firstword $(shell command -v compute-sanitizer) /usr/local/cuda/bin/compute-sanitizer)

# Linked as needed, so that they also start on a GPU host that lacks the server's libraries.
$(KERNEL_BUILD)/kernels: %: %.o $(KERNEL_LINKED)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ -Wl,--as-needed $(LDLIBS)

$(KERNEL_CRITERION): %: %.o $(KERNEL_LINKED)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ -Wl,--as-needed $(LDLIBS) -lcriterion

.PHONY: test-gpu test-gpu-sanitizers
test-gpu: test-gpu-sanitizers
test-gpu-sanitizers: $(KERNEL_BUILD)/kernels $(BUILD)/libdeltad-cuda.so
	scripts/run-sanitizers.sh $(COMPUTE_SANITIZER) $<
