#!/usr/bin/env bash
# run-criterion.sh [--gpu] PROGRAM...: runs Criterion programs. Criterion itself passes a program that runs nothing and
# keeps quiet about skips, so this reads its report. With --gpu, tests run one at a time and a skip is a failure.
set -euo pipefail

gpu=false
flags=()
if [[ ${1-} == --gpu ]]; then
    gpu=true
    flags=(--jobs 1)
    shift
fi

report=$(mktemp)
trap 'rm -f "$report"' EXIT

complain() {
    echo "$1" >&2
    return 1
}

run_program() {
    : >"$report"
    "$1" "${flags[@]}" --output "tap:$report" || return
    grep --quiet '^ok' "$report" || complain "$1 ran no test" || return
    if grep '^ok.*# SKIP' "$report" && $gpu; then
        complain "$1 skipped tests"
    fi
}

(($#)) || complain "no test programs were named"
[[ -e /proc/self/exe ]] || complain "Criterion finds no tests unless /proc is mounted: mount -t proc proc /proc"
failed=()
for program in "$@"; do
    echo "$program"
    run_program "$program" || failed+=("$program")
done
((${#failed[@]} == 0)) || complain "Failed: ${failed[*]}"
