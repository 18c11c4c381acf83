#!/usr/bin/env bash
# run-fuzzers.sh FOLDER SECONDS [TARGET...]: runs the fuzz targets that were built in FOLDER.
# With SECONDS, each in turn searches for that long and keeps its corpus. With 0, all make a short run at once, from a
# fixed seed.
set -euo pipefail

folder=$1 seconds=$2
shift 2
(($#)) || mapfile -t all < <(basename --suffix=.txt test/fuzz/seeds/*.txt)
export UBSAN_OPTIONS=print_stacktrace=1 OMP_NUM_THREADS=1

run_target() {
    local work=$folder/runs/$1
    local flags=(-max_total_time="$seconds") corpus=("$work/corpus")
    ((seconds)) || flags=(-seed=1 -runs=2000) corpus=()
    rm -rf "$work/seeds"
    mkdir -p "$work/seeds" "$work/corpus"
    split --lines=1 "test/fuzz/seeds/$1.txt" "$work/seeds/"
    if ! "$folder/test/fuzz/fuzz_$1" "${flags[@]}" -max_len=4096 -timeout=60 -artifact_prefix="$work/" \
        "${corpus[@]}" "$work/seeds" 2>"$work/log"; then
        grep --text --invert-match --extended-regexp '^(#[0-9]|INFO|\sNEW_FUNC|0x)' "$work/log" >&2
        return 1
    fi
    grep --text DONE "$work/log" | awk -v target="$1" '{ print target ": " substr($1, 2) " inputs, " $4 " edges" }'
}

failed=()
declare -A running=()
for target in "${all[@]}" "$@"; do
    if ((seconds)); then
        run_target "$target" || failed+=("$target")
    else
        run_target "$target" &
        running[$target]=$!
    fi
done
for target in "${!running[@]}"; do
    wait "${running[$target]}" || failed+=("$target")
done
((${#failed[@]} == 0)) || { echo "Findings in: ${failed[*]}" >&2 && exit 1; }
