# For .ci/run and scripts/test-all to source. A failed stage does not stop the others, and finish lists the failures.
cd "$(dirname "$0")/.." || exit
strict=CMAKE_FLAGS="-DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DPACELINE_ARROW=ON -DPACELINE_CUDA=ON"
failures=()
trap 'exit 130' INT

minutes() { printf '%d:%02d' $((SECONDS / 60)) $((SECONDS % 60)); }

stage() {
  echo "=== $* (at $(minutes))"
  "$@" || failures+=("$*")
}

finish() {
  for failure in "${failures[@]}"; do echo "=== FAILED: $failure"; done
  [ ${#failures[@]} = 0 ] || exit 1
  echo "=== passed in $(minutes)"
}
