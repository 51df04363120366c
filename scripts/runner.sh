# shellcheck shell=bash
# Runs test programs and counts their results. Sourced by test.sh and by the GPU bundle.
#
# COLI_TEST_TIMEOUT  seconds that each program may take
# COLI_TEST_WRAP     a command to run each program under, such as compute-sanitizer

readonly EXIT_SKIPPED=77
readonly EXIT_TIMED_OUT=124
passed=0
failed=0
skipped=0

skip() {
    echo "SKIPPED $1"
    skipped=$((skipped + 1))
}

fail() {
    echo "FAILED  $1"
    failed=$((failed + 1))
}

# Usage: run_step NAME COMMAND... Returns the command's status.
# $on_skip names the function that counts a command which skips itself.
run_step() {
    local name=$1 status=0 start elapsed
    shift
    echo "== $name"
    start=$(date +%s%3N)
    "$@" || status=$?
    elapsed="$(($(date +%s%3N) - start)) ms"
    case $status in
    0)
        echo "passed  $name ($elapsed)"
        passed=$((passed + 1))
        ;;
    "$EXIT_SKIPPED") "${on_skip:-skip}" "$name (did not run)" ;;
    "$EXIT_TIMED_OUT") fail "$name (timed out after $elapsed)" ;;
    *) fail "$name (status $status, $elapsed)" ;;
    esac
    return "$status"
}

# Usage: run_program LABEL PROGRAM [ARGUMENT...]
run_program() {
    local label=$1 wrapper
    shift
    read -ra wrapper <<<"${COLI_TEST_WRAP:-}"
    run_step "${1##*/} on the $label" \
        timeout --foreground --kill-after=5 "${COLI_TEST_TIMEOUT:-$default_timeout}" "${wrapper[@]}" "$@"
}

# Prints the totals, and succeeds if something passed and nothing failed.
summarize() {
    echo "$passed passed, $failed failed, $skipped skipped"
    ((passed > 0 && failed == 0))
}
