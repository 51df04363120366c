# shellcheck shell=bash
# The part of test.sh that runs the stand-in driver and the memory checkers. Sourced by it.

faults=target/c-programs/faults

# Prints the functions of the header that reach the driver, but that no fault is injected into.
without_injection() {
    local swept=(c_tests/exercise/{calls,scene}.c c_tests/faults/{harness,upkeep}.c)
    local no_driver='_(device_|group_stats|stats|last_error|version|set_|summary|block_elems|planar_rows|tensor_(bytes|vram|device|upload_at)|alloc_footprint|(chain|tier)_ops)'
    local name
    for name in $(grep -oE '\bcoli_cuda_\w+' packaging/exports.txt | grep -vE "^coli_cuda$no_driver"); do
        grep -qF "$name(" "${swept[@]}" || echo "$name"
    done
}

run_program "stand-in driver" "$faults"
for name in $(without_injection); do
    skip "faults in $name (c_tests/exercise/calls.c has no entry for it)"
done

# AddressSanitizer sees the tests, and the library's allocations and copies. Its guess at the
# thread-local storage of a dlopened library is wrong for newer glibc, and crashes the leak check.
export ASAN_OPTIONS=allocator_may_return_null=1:intercept_tls_get_addr=0
for program in ${SANITIZED_TESTS:-}; do
    COLI_CUDA_BACKEND=cpu COLI_TEST_QUICK=1 COLI_TEST_SECONDS=0 \
        run_program "CPU with AddressSanitizer" "$program"
done
[[ -n ${SANITIZED_TESTS:-} ]] || skip "tests with AddressSanitizer (the compiler has none)"

# valgrind sees each load and store of the library too, but is too slow for tests that compute much.
under_valgrind() {
    COLI_CUDA_BACKEND=cpu COLI_TEST_QUICK=1 \
        COLI_TEST_WRAP='valgrind --quiet --error-exitcode=9 --leak-check=no --fair-sched=yes' \
        run_program "CPU under valgrind" "$1"
}

if command -v valgrind >/dev/null; then
    for name in bad_input bad_pipe_input host_process lifecycle sequences; do
        under_valgrind "target/c-programs/$name"
    done
    COLI_TEST_ONLY=heap under_valgrind "$faults"
else
    skip "tests under valgrind (it is not installed)"
fi
