#!/usr/bin/env bash
# Sets everything up and runs the tests. A first argument --quick leaves out the slow files. The rest go to pytest.
source "$(dirname "$0")/setup.sh" dev
[ "${1:-}" != --quick ] || set -- -m "not slow" "${@:2}"
# The models are tiny, so a process a core is faster than threads.
export TF_NUM_INTRAOP_THREADS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts would compile tfasr again
pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
