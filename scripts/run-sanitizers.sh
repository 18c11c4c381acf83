#!/usr/bin/env bash
# run-sanitizers.sh SANITIZER KERNELS: runs the small op cases under memcheck and racecheck, on both sets of kernels.
set -euo pipefail

sanitizer=$1 kernels=$2
report=$(mktemp)
trap 'rm -f "$report"' EXIT

check_under() {
    "$sanitizer" --target-processes all --print-limit 0 "$@" "$kernels" check --small --unguarded "${path[@]}"
}

# racecheck finds hazards inside cuBLAS's nvjet kernels. With --kernel-name-exclude for them, a case ends in a fault.
list_our_hazards() {
    grep --extended-regexp '^=+ .*(Error|Warning)' "$report" | grep --invert-match 'access at nvjet_'
}

for choice in '' --portable; do
    read -ra path <<<"$choice"
    check_under --tool memcheck --error-exitcode 1
    check_under --tool racecheck | tee "$report"
    if list_our_hazards >&2; then
        exit 1
    fi
done
