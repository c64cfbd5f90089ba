#!/usr/bin/env bash
# Everything that needs a GPU, from a checkout, installing nothing. Each form stops within 6 minutes.
#
#   benchmarks/gpu.sh FOLDER             the CUDA tests, then the benchmark: tests.log, gpu.json
#   benchmarks/gpu.sh FOLDER --sweep     tile and block sizes: sweep.json
#   benchmarks/gpu.sh FOLDER --sanitize  compute-sanitizer on the kernels: memcheck.log, racecheck.log
set -uo pipefail
out=$(realpath -m "${1:?usage: benchmarks/gpu.sh FOLDER [--sweep | --sanitize]}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit 1
export GPUPCA_REQUIRE_CUDA=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
pytest=("$python" -m pytest -q -m cuda --tb=short -p no:cacheprovider -p no:benchmark)
status=0

case ${2:-} in
  --sweep)
    timeout 350 "$python" -m benchmarks.gpu "$out" --sweep --seconds 280 || status=1
    ;;
  --sanitize)
    for tool in memcheck racecheck; do
      timeout 170 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
        --kernel-name 'regex=^(shifted_sums|add_tiles|centre|ranges|scales|slice|combine)$' \
        "${pytest[@]}" tests/backends/cuda/test_kernels.py >"$out/$tool.log" 2>&1 || status=1
      tail -n 5 "$out/$tool.log"
    done
    ;;
  "")
    # Most of the tests' time is first-use compilation, which spreads well over cores.
    "$python" -c "import xdist" 2>/dev/null && pytest+=(-n 6)
    OPENBLAS_NUM_THREADS=2 OMP_NUM_THREADS=2 timeout 200 "${pytest[@]}" --maxfail 40 \
      >"$out/tests.log" 2>&1 || status=1
    tail -n 25 "$out/tests.log"
    timeout $((350 - SECONDS)) "$python" -m benchmarks.gpu "$out" --seconds $((320 - SECONDS)) || status=1
    ;;
  *)
    echo "unknown option $2" >&2
    exit 2
    ;;
esac
exit $status
