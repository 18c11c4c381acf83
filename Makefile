# `make` builds build/deltad, and its CUDA back end where a toolkit is found. `make install` and `make uninstall` take
# PREFIX and DESTDIR; see docs/installing.md. The other tasks are in scripts/tasks.mk.

VERSION := 0.1.0
# Not from the environment, where the name has other meanings, since `make clean` deletes it.
BUILD := build
PKG_CONFIG ?= pkg-config
PREFIX ?= /usr/local
PACKAGES := libmicrohttpd gnutls libcjson libpcre2-8 libutf8proc libcurl yaml-0.1

include scripts/conda.mk

CFLAGS ?= -O2 -g
override CPPFLAGS += -I. -D_GNU_SOURCE
# No contraction: the CPU back end's sums must not depend on what the compiler fuses.
override CFLAGS += -std=c11 -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -ffp-contract=off -fopenmp -pthread
LDLIBS = $(shell $(PKG_CONFIG) --libs $(PACKAGES)) -lm -ldl

SOURCES := $(filter-out server/main.c,$(shell find server engine kernels/cpu -name '*.c'))
OBJECTS := $(SOURCES:%.c=$(BUILD)/%.o)
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard test/unit/test_*.c))
UNIT_SUPPORT := $(patsubst %.c,$(BUILD)/%.o,$(wildcard test/unit/support/*.c))

# Writes the target only if its text would change, so that what depends on it is rebuilt only then.
record = mkdir -p $(@D) && { echo '$(1)' | cmp -s - $@ || echo '$(1)' > $@; }

.PHONY: all install uninstall clean always
all: $(BUILD)/deltad

include kernels/cuda/cuda.mk

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c -o $@ $<

# A digest, unlike a commit, needs no git, tells edited sources apart, and stays the same when only docs or tests change.
BUILD_ID := $(VERSION)+$(shell find server engine kernels -type f -regex '.*/[^./][^/]*\.\(c\|h\|cu\|cuh\|html\|css\|js\)' \
                               | LC_ALL=C sort | xargs sha256sum | sha256sum | cut -c -12)
IDENTIFIED := engine/base/build kernels/cuda/identity
$(IDENTIFIED:%=$(BUILD)/%.o) $(IDENTIFIED:=.tidy): override CPPFLAGS += -DBUILD_ID='"$(BUILD_ID)"'
$(IDENTIFIED:%=$(BUILD)/%.o): $(BUILD)/id
$(BUILD)/id: always
	@$(call record,$(BUILD_ID))

$(BUILD)/server/page/page.o: $(wildcard $(addprefix server/page/*.,html css js))

$(BUILD)/libdeltad.a: $(OBJECTS)
$(BUILD)/libsupport.a: $(UNIT_SUPPORT)
$(BUILD)/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(AR) qcs $@ $^

$(BUILD)/deltad: $(BUILD)/server/main.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS)

$(UNIT_TESTS): %: %.o $(BUILD)/libsupport.a $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS) -lcriterion

# These add to KERNEL_TESTS and GPU_TESTS (Criterion programs) and TEST_DRIVERS (programs that pytest runs).
KERNEL_TESTS :=
GPU_TESTS :=
TEST_DRIVERS :=
-include $(wildcard test/*/tests.mk)
include scripts/tasks.mk

install: all
	PREFIX='$(PREFIX)' scripts/install.sh $(BUILD) '$(DESTDIR)'

uninstall:
	PREFIX='$(PREFIX)' scripts/install.sh --remove '$(DESTDIR)'

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
