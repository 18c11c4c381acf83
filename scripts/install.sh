#!/usr/bin/env bash
# install.sh BUILD [ROOT]: installs a built deltad under ROOT. It starts nothing, and keeps an existing configuration.
# install.sh --remove [ROOT]: removes all that it installed but the configuration.
# docs/installing.md describes PREFIX, SYSCONFDIR and BUNDLE_CUDA, which come from the environment.
set -euo pipefail
umask 022

build=$1
root=${2:-}
source=$(dirname "$0")/..

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

PREFIX=${PREFIX:-/usr/local}
PREFIX=${PREFIX%/}
case $PREFIX in
/usr | /usr/local | /opt/*) SYSCONFDIR=${SYSCONFDIR:-/etc} ;;
*) SYSCONFDIR=${SYSCONFDIR:-$PREFIX/etc} ;;
esac
for folder in "$PREFIX/" "$SYSCONFDIR"; do
    [[ $folder =~ ^/[[:alnum:]/._+@-]*$ ]] ||
        fail "PREFIX and SYSCONFDIR go into the units, so they must be absolute and plain, which '${folder%/}' is not"
done
[[ ${BUNDLE_CUDA:=auto} =~ ^(auto|yes|no)$ ]] || fail "BUNDLE_CUDA must be auto, yes or no"

readonly prefix=$root$PREFIX back_end=$build/libdeltad-cuda.so
readonly home=$prefix/lib/deltad units=$prefix/lib/systemd/system
readonly copy_notice=$home/cuda/NOTICE
zsh_folder=site-functions
[[ $PREFIX != /usr ]] || zsh_folder=vendor-completions
declare -A described=(
    [man]=$prefix/share/man/man1/deltad.1
    [bash]=$prefix/share/bash-completion/completions/deltad
    [zsh]=$prefix/share/zsh/$zsh_folder/_deltad
    [fish]=$prefix/share/fish/vendor_completions.d/deltad.fish
)

# Writes standard input to a file, with the default folders in it replaced by the chosen ones.
write_relocated() {
    mkdir -p "$(dirname "$1")"
    sed -E "s,/etc/deltad,\n,g; s,/usr/local/(bin|lib|share)\b,$PREFIX/\1,g; s,\n,$SYSCONFDIR/deltad,g" >"$1"
}

remove() {
    rm -rf "$home" "$prefix/share/doc/deltad" "$prefix/share/deltad"
    rm -f "$prefix/bin/deltad" "$prefix/lib/sysusers.d/deltad.conf" "${described[@]}"
    for unit in "$source"/config/*.{service,socket}; do
        rm -f "$units/${unit##*/}"
    done
}

check_build() {
    local version
    version=$("$build/deltad" --version) || fail "there is no working $build/deltad; run make"
    [[ ! -f $back_end ]] || grep -qF "${version#deltad }" "$back_end" ||
        fail "$back_end is from another build than $build/deltad; run make where it finds nvcc, or delete that file"
}

# The back end seeks cuBLAS and NCCL in a folder "cuda" beside itself. A toolkit in a checkout or a home folder may
# go away, and the service cannot see it, so its libraries are copied.
install_cuda_libraries() {
    local toolkit major
    toolkit=$(realpath -eq "$build/cuda") || toolkit=
    case $BUNDLE_CUDA:$toolkit in
    auto:*/.venv-cuda/*) ;;
    auto:/usr/* | auto:/opt/*)
        [[ -d $home/cuda ]] || ln -s "$toolkit" "$home/cuda"
        return 0
        ;;
    auto: | no:*) return 0 ;;
    esac
    toolkit=${toolkit:-/usr/local/cuda/lib64}
    major=$(grep -aom1 'libcublasLt\.so\.[0-9]*' "$back_end" | sed -n '1s/.*\.//p')
    install -D -m 644 -t "$home/cuda" "$toolkit/libcublasLt.so.$major"
    [[ ! -e $toolkit/libnccl.so.2 ]] || install -m 644 -t "$home/cuda" "$toolkit/libnccl.so.2"
    echo "These libraries are NVIDIA's, under NVIDIA's own licences. Installing deltad replaces this folder." >"$copy_notice"
}

# Old files are unlinked and not overwritten, so a running daemon keeps its own. CUDA libraries of an earlier
# install would hide those of this build's toolkit, so they go too. A folder that the operator made stays.
install_program() {
    rm -f "$home"/lib*.so*
    [[ ! -L $home/cuda && ! -f $copy_notice ]] || rm -r "$home/cuda"
    install -D -t "$home" "$build/deltad"
    mkdir -p "$prefix/bin"
    ln -sfn ../lib/deltad/deltad "$prefix/bin/deltad"
    if [[ -f $back_end ]]; then
        install -m 644 -t "$home" "$back_end"
        install_cuda_libraries
    fi
}

install_service() {
    for unit in "$source"/config/*.{service,socket}; do
        write_relocated "$units/${unit##*/}" <"$unit"
    done
    install -D -m 644 "$source/config/deltad.sysusers" "$prefix/lib/sysusers.d/deltad.conf"
    write_relocated "$prefix/share/deltad/deltad.yaml" <"$source/config/deltad.yaml"
    [[ -e $root$SYSCONFDIR/deltad/deltad.yaml ]] ||
        install -D -m 644 -t "$root$SYSCONFDIR/deltad" "$prefix/share/deltad/deltad.yaml"
}

install_documents() {
    for format in "${!described[@]}"; do
        "$source/packaging/describe.sh" "$build/deltad" "$format" | write_relocated "${described[$format]}"
    done
    rm -rf "$prefix/share/doc/deltad"
    install -D -m 644 -t "$prefix/share/doc/deltad" "$source"/{README.md,LICENSE,NOTICE}
    install -D -m 644 -t "$prefix/share/doc/deltad/docs" "$source"/docs/*.*
    install -D -m 644 -t "$prefix/share/doc/deltad/config" "$source"/config/{grafana,prometheus}*
}

if [[ $build == --remove ]]; then
    remove
else
    check_build
    install_program
    install_service
    install_documents
fi
