#!/usr/bin/env bash
# install.sh BUILD [ROOT]: installs a built deltad and its systemd units under ROOT. It starts nothing, and keeps an
# existing configuration.
set -euo pipefail

build=$1
root=${2:-}
config=$(dirname "$0")/../config
prefix=$root/usr/local

install -D -t "$prefix/lib/deltad" "$build/deltad"
install -d "$prefix/bin"
ln -sfn ../lib/deltad/deltad "$prefix/bin/deltad"

# The program looks for its CUDA back end beside itself. A toolkit in a home folder is hidden from the service, so the
# libraries that come from one are copied too.
rm -f "$prefix"/lib/deltad/lib*.so*
if [[ -f $build/libdeltad-cuda.so ]]; then
    install -m 644 -t "$prefix/lib/deltad" "$build/libdeltad-cuda.so"
    ldd "$build/libdeltad-cuda.so" | awk '$1 ~ /^libcu(blas|dart)/ && $3 ~ /^\// && $3 !~ /^\/(usr|lib)/ { print $3 }' |
        xargs -r install -m 644 -t "$prefix/lib/deltad"
fi

install -D -m 644 -t "$prefix/lib/systemd/system" "$config"/deltad*.service "$config/deltad.socket"
install -D -m 644 "$config/deltad.sysusers" "$prefix/lib/sysusers.d/deltad.conf"
[[ -e $root/etc/deltad/deltad.yaml ]] || install -D -m 644 -t "$root/etc/deltad" "$config/deltad.yaml"
