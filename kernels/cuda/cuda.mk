# The CUDA back end: a shared object that the daemon loads at start.
# CUDA_ARCHS is a list such as "80 90a", or "all". By default it is the cards present, or 90a where there is none.

# sudo changes PATH and drops CUDA_HOME, so `make install` keeps the last build's toolkit and cards.
last_built_with = $(if $(filter install,$(MAKECMDGOALS)),$(shell cat $(BUILD)/kernels/cuda/last-$(1) 2>/dev/null))

ifeq ($(origin NVCC),undefined)
NVCC := $(or $(wildcard $(call last_built_with,NVCC)),$(shell scripts/toolkit.sh find))
endif
ifeq ($(origin CUDA_ARCHS),undefined)
CUDA_ARCHS := $(if $(NVCC),$(or $(call last_built_with,CUDA_ARCHS),$(shell scripts/toolkit.sh archs)))
endif

ifeq ($(CUDA_ARCHS),all)
# Before CUDA 12.8 there is no sm_120, and such a card compiles the PTX of sm_80.
CUDA_LATEST := $(if $(NVCC),$(patsubst sm_%,%,$(filter sm_120,$(shell $(NVCC) --list-gpu-code))))
CUDA_TARGETS := $(foreach arch,80 89 90a $(CUDA_LATEST),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
                -gencode=arch=compute_80,code=compute_80
else
CUDA_TARGETS := $(foreach arch,$(CUDA_ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch))
endif

CUDA_FLAGS := -I. -O3 -std=c++17 -Werror all-warnings -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra,-Werror \
              $(CUDA_TARGETS) $(NVCCFLAGS)
CUDA_OBJECTS := $(patsubst %.cu,$(BUILD)/%.o,$(wildcard kernels/cuda/*.cu))

.PHONY: cuda no-cuda
cuda: $(BUILD)/libdeltad-cuda.so
ifneq ($(NVCC),)
all: cuda
else ifeq ($(origin NVCC),file)
all: no-cuda
endif

no-cuda: $(BUILD)/deltad
	@scripts/toolkit.sh explain

CUDA_CHOICES := $(addprefix $(BUILD)/kernels/cuda/last-,NVCC CUDA_ARCHS)
$(CUDA_CHOICES): $(BUILD)/kernels/cuda/last-%: always
	@$(call record,$($*))

# Another CUDA_ARCHS, or another toolkit, rebuilds every object.
$(BUILD)/kernels/cuda/flags: $(CUDA_CHOICES) always
	@test -n '$(NVCC)' || { scripts/toolkit.sh explain; \
		echo 'The CUDA back end needs nvcc: put it on PATH, set NVCC, or run `make toolkit`.' >&2; exit 1; }
	@$(call record,$(shell $(or $(NVCC),true) --version | tail -1) $(CUDA_FLAGS))

$(BUILD)/%.o: %.cu $(BUILD)/kernels/cuda/flags
	$(NVCC) $(CUDA_FLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/kernels/cuda/identity.o: override CFLAGS += -fPIC

# cuBLAS and NCCL are sought in a folder "cuda" beside the back end, which here is a link to the toolkit's, and then in
# the usual place. No other path of this machine is built in, so the file can be installed as it is.
CUDA_USUAL_LIBRARIES := /usr/local/cuda/lib64
# By its full name, the only one that NVIDIA's wheels have.
CUDA_BLAS = libcublasLt.so.$(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
$(BUILD)/libdeltad-cuda.so: $(CUDA_OBJECTS) $(BUILD)/kernels/cuda/identity.o $(BUILD)/kernels/cuda/libraries
	@# In a file, since nvcc would let a shell expand it.
	@echo '-Wl,--enable-new-dtags,-rpath=$$ORIGIN/cuda:$(CUDA_USUAL_LIBRARIES)' > $(BUILD)/kernels/cuda/run-path
	$(NVCC) $(CUDA_TARGETS) -shared -o $@ $(filter %.o,$^) -l:$(CUDA_BLAS) \
		-Xcompiler @$(BUILD)/kernels/cuda/run-path
	@rm -f $(@D)/cuda && folder=$$(cat $(lastword $^)) && \
		{ [ "$$folder" -ef $(CUDA_USUAL_LIBRARIES) ] || [ ! -d "$$folder" ] || ln -s "$$folder" $(@D)/cuda; }

$(BUILD)/kernels/cuda/libraries: $(BUILD)/kernels/cuda/flags always
	@$(call record,$(if $(NVCC),$(shell scripts/toolkit.sh libraries $(NVCC))))
