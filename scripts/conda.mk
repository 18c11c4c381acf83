# Conda's compiler and pkg-config do not see the system's libraries, and its flags tie the program to its own. Where the
# system has the libraries, these are set aside, unless they are given on make's command line.

CONDA_FOLDERS := $(patsubst %/bin/../conda-meta,%,$(wildcard $(addsuffix /../conda-meta,$(subst :, ,$(PATH)))))
names_conda = $(strip $(foreach folder,$(CONDA_FOLDERS),$(findstring $(folder)/,$(1))))

ifneq ($(and $(CONDA_FOLDERS),$(shell /usr/bin/pkg-config --libs $(PACKAGES) 2>/dev/null)),)
ifneq ($(call names_conda,$(shell command -v $(CC);)),)
# Without -B it would take the assembler and the linker from PATH.
CC := /usr/bin/cc -B/usr/bin/
endif
ifneq ($(call names_conda,$(shell command -v $(PKG_CONFIG);)),)
PKG_CONFIG := /usr/bin/pkg-config
endif
$(foreach name,CFLAGS CPPFLAGS LDFLAGS,$(if $(call names_conda,$($(name))),$(eval undefine $(name))))
endif
