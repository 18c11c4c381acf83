#!/usr/bin/env bash
# Finds the CUDA toolkit that fits this machine, or fetches one into the checkout. It never touches the driver.
#
#   toolkit.sh find               print the first nvcc that fits, or nothing
#   toolkit.sh explain            say why none fits, if that is worth saying
#   toolkit.sh prepare GROUP...   install those groups of packages and, if there is a GPU, what building for it needs
#   toolkit.sh fetch              fetch the toolkit, with or without a GPU
#   toolkit.sh archs              print the architectures to build for
#   toolkit.sh libraries NVCC     print the folder of that toolkit's libraries
set -euo pipefail
unset CDPATH # With it, cd prints, and may go elsewhere.
cd "$(dirname "$0")/.."

readonly least_release=12.4 least_arch=80
readonly requirements=requirements-cuda.txt own=.venv-cuda own_release=13.0 own_least_driver=580
readonly use_the_cpu="To serve on the CPU instead: make run ARGS='--device cpu'"

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

has_device_node() {
    compgen -G '/dev/nvidia[0-9]*' >/dev/null
}

driver_lists_a_gpu() {
    [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]
}

has_card_on_the_bus() {
    grep -qsxE 'MODALIAS=pci:v000010DE.*bc03.*' /sys/bus/pci/devices/*/uevent
}

# A driver whose module does not load, as after a new kernel, lists no GPU and makes no device node.
has_gpu() {
    driver_lists_a_gpu || has_device_node || { command -v nvidia-smi >/dev/null && has_card_on_the_bus; }
}

# Such as "75" and "90", one a line. Nothing if the driver does not tell.
card_archs() {
    { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
        sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -nu
}

usable_archs() {
    card_archs | awk -v least=$least_arch '$1 >= least'
}

# The latest CUDA that the driver supports, or nothing.
driver_release() {
    { nvidia-smi 2>/dev/null || true; } | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\.[0-9]*\).*/\1/p'
}

# A driver runs compiled kernels from any toolkit of its own major version, or of an earlier one.
driver_is_too_old_for() {
    local driver
    driver=$(driver_release)
    [[ -n $driver ]] && ((${driver%.*} < ${1%.*}))
}

candidates() {
    {
        [[ -z ${CUDA_HOME:-} ]] || echo "$CUDA_HOME/bin/nvcc"
        type -ap nvcc || true
        echo "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"
        ! cmp -s $requirements $own/installed || echo $own/toolkit/bin/nvcc
    } | awk '!seen[$0]++' | while read -r nvcc; do [[ ! -x $nvcc ]] || echo "$nvcc"; done
}

# Prints why this nvcc is of no use here, or nothing.
version_fault() {
    local nvcc=$1 release arch
    release=$("$nvcc" --version 2>/dev/null | sed -n 's/.*release \([0-9]*\.[0-9]*\).*/\1/p') || true
    if ! printf '%s\n' $least_release "$release" | sort --version-sort --check=quiet; then
        echo "it is CUDA ${release:-of no known version}, and deltad needs $least_release or later"
    elif driver_is_too_old_for "$release"; then
        echo "it is CUDA $release, and the driver supports only CUDA $(driver_release)"
    else
        for arch in $(usable_archs); do
            [[ $("$nvcc" --list-gpu-code)$'\n' == *sm_$arch$'\n'* ]] || echo "it cannot compile for this GPU, sm_$arch"
        done
    fi
}

# The same, and also that it lacks cuBLAS or a C++ compiler that it accepts.
fault() {
    local words
    words=$(version_fault "$1")
    if [[ -n $words ]]; then
        echo "$words"
    elif ! words=$("$1" -E -x cu - 2>&1 >/dev/null <<<'#include <cublasLt.h>'); then
        echo "it cannot compile a program that uses cuBLAS ($(grep -m1 -iE 'error|fatal' <<<"$words" || echo "$words"))"
    fi
}

# first_without JUDGE: the first candidate in which that function finds no fault.
first_without() {
    local nvcc
    while read -r nvcc; do
        [[ -n $("$1" "$nvcc") ]] || { echo "$nvcc" && return; }
    done < <(candidates)
}

list_faults() {
    local nvcc
    candidates | while read -r nvcc; do echo "$nvcc is not used: $(fault "$nvcc")."; done
}

check_card() {
    local archs
    archs=$(card_archs)
    if command -v nvidia-smi >/dev/null && ! driver_lists_a_gpu; then
        fail "This machine has an NVIDIA GPU, but its driver does not work: $(nvidia-smi --list-gpus 2>&1)" "$use_the_cpu"
    elif [[ -n $archs && -z $(usable_archs) ]]; then
        fail "This GPU is sm_${archs##*$'\n'}, and deltad needs sm_$least_arch or later." "$use_the_cpu"
    fi
}

check_driver() {
    driver_is_too_old_for $own_release || return 0
    list_faults >&2
    fail "The driver supports only CUDA $(driver_release), and the toolkit that deltad would fetch is CUDA $own_release." \
        "Upgrade the driver to $own_least_driver or later. With a driver for CUDA 12, a CUDA 12 toolkit from $least_release on will do too." \
        "$use_the_cpu"
}

fetch() {
    ! cmp -s $requirements $own/installed || return 0
    scripts/install-packages.sh cuda python
    echo "Downloading NVIDIA's CUDA $own_release wheels from PyPI into $own, about 0.7 GB (1.2 GB unpacked):"
    sed -n 's/^[a-z]/    &/p' $requirements
    python3 -m venv --clear $own
    scripts/pip-install.sh $own --no-cache-dir --no-deps --only-binary :all: --requirement $requirements ||
        fail "The toolkit could not be downloaded, for the reason above." "$use_the_cpu"

    # The wheels lack a name that linking needs, and keep NCCL apart.
    (
        cd $own
        ln -s lib/python3*/site-packages/nvidia/cu13 toolkit
        cd toolkit
        ln -s lib lib64
        ln -sr ../nccl/include/* include
        ln -sr ../nccl/lib/libnccl.so.2 lib
    )
    cp $requirements $own/installed
}

prepare() {
    if ! has_gpu; then
        ! has_card_on_the_bus || echo "This machine has an NVIDIA card but no driver for it, so deltad cannot use it." >&2
        exec scripts/install-packages.sh "$@"
    fi
    check_card
    # All the packages at once, so that a user without root has one command to pass on.
    if [[ -n $(first_without version_fault) ]]; then
        scripts/install-packages.sh "$@" cuda
    else
        check_driver
        scripts/install-packages.sh "$@" cuda python
    fi
    [[ -z $(first_without fault) ]] || return 0

    check_driver
    list_faults >&2
    fetch
    [[ -n $(first_without fault) ]] || fail "No CUDA toolkit works here." "$(list_faults)" "$use_the_cpu"
}

explain() {
    list_faults >&2
    ! has_gpu || echo "There is a GPU but no CUDA toolkit that fits, so there is no CUDA back end. \`make run\` fetches one." >&2
}

archs() {
    local archs
    archs=$(usable_archs | sed 's/^90$/90a/' | xargs)
    if [[ -z $archs ]] && has_device_node; then
        archs=all
    fi
    echo "${archs:-90a}"
}

# nvcc may be a link or a wrapper, so it is asked.
libraries() {
    "$1" --dryrun -x cu /dev/null 2>&1 | sed -n 's/^#\$ LIBRARIES=.*-L\([^"]*\).*/\1/p' | xargs -r -d '\n' realpath -m
}

case ${1:-} in
find) first_without fault ;;
explain | prepare | fetch | archs | libraries) "$@" ;;
*) fail "$(sed -n '2,/^set/s/^# \?//p' "$0")" ;;
esac
