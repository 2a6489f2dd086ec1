#!/usr/bin/env bash
# Builds the emulator and runs pytest on it: tests/emulator/run.sh tests/kernels/test_assign.py
set -euo pipefail
build=$(dirname "$0")/../../build/native
target=${EMULATOR_TARGET:-emulator}
# The lock lets several runs start at once.
flock "$build" cmake --build "$build" --target "$target"
# Filling fresh allocations with 0xff turns an output that no kernel wrote into NaN.
export ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=268435456
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  exec python -m pytest --emulator="$build/tests/emulator/$target.so" --capture=sys \
  -m "not slow and not gpu" "$@"
