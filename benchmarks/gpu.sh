#!/usr/bin/env bash
# Everything that needs a GPU, from a checkout, installing nothing. Each form stops within 8 minutes.
#
#   benchmarks/gpu.sh FOLDER             the headline, the tests of both GPU backends, then the other benchmarks:
#                                        gpu.json, tests.log, doctor.json, doctor.log, bench.json
#   benchmarks/gpu.sh FOLDER --tiny      the same at the smallest sizes, to rehearse
#   benchmarks/gpu.sh FOLDER --sweep     tile and block sizes: sweep.json
#   benchmarks/gpu.sh FOLDER --sanitize  compute-sanitizer on the kernels: memcheck.log, racecheck.log
#
# The C extension need not be built. An interrupt, unlike a kill, lets pytest print its failures.
set -uo pipefail
out=$(realpath -m "${1:?usage: benchmarks/gpu.sh FOLDER [--tiny | --sweep | --sanitize]}")
python=${PYTHON:-python3}
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit 1
export GPUPCA_REQUIRE_CUDA=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
pytest=("$python" -m pytest -q -m cuda --tb=short -p no:cacheprovider -p no:benchmark)
status=0

# Runs a command until the script is $1 seconds old.
until_second() {
  local left=$(($1 - SECONDS))
  ((left > 0)) && timeout -s INT -k 3 $left "${@:2}"
}

# Starts jobs until the script is $1 seconds old. After a crash, or on losing the card, a new process goes on.
benchmark() {
  while :; do
    until_second $(($1 + 25)) "$python" -m benchmarks.gpu "$out" --resume --seconds $(($1 - SECONDS)) "${@:2}" && return
    local code=$?
    status=1
    (((code == 3 || code > 128) && SECONDS < $1)) || return
  done
}

case ${2:-} in
  --sweep)
    rm -f "$out/sweep.json"
    benchmark 320 --sweep
    ;;
  --sanitize)
    for tool in memcheck racecheck; do
      timeout -s INT -k 5 170 compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
        --kernel-name 'regex=^(shifted_sums|mean_offset|add_tiles|centre|tally|ranges|scales|slice|means|combine|merge|finish|pack|unpack|lowest|densify)$' \
        "${pytest[@]}" tests/backends/cuda/test_{kernels,surroundings}.py -k "kernels or masked" >"$out/$tool.log" 2>&1 || status=1
      tail -n 5 "$out/$tool.log"
    done
    ;;
  "" | --tiny)
    rm -f "$out/gpu.json"
    benchmark 40 --jobs 2 "${@:2}"
    # Most of the tests' time is first-use compilation, which spreads well over cores.
    "$python" -c "import xdist" 2>/dev/null && pytest+=(-n "$(($(getconf _NPROCESSORS_ONLN) < 6 ? 2 : 6))")
    OPENBLAS_NUM_THREADS=2 OMP_NUM_THREADS=2 timeout -s INT -k 10 180 "${pytest[@]}" --maxfail 40 \
      --continue-on-collection-errors >"$out/tests.log" 2>&1 || status=1
    tail -n 25 "$out/tests.log"
    until_second $((SECONDS + 60)) "$python" -m gpupca doctor --device cuda --json >"$out/doctor.json" 2>"$out/doctor.log" || status=1
    benchmark 400 "${@:2}"
    rows=100000,1000000
    [ $# = 1 ] || rows=300
    until_second 475 "$python" -m gpupca bench --device cuda --rows $rows --seconds 10 --json >"$out/bench.json" || status=1
    ;;
  *)
    echo "unknown option $2" >&2
    exit 2
    ;;
esac
exit $status
