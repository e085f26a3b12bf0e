#!/usr/bin/env bash
# Sets everything up and runs the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh" dev
# The models are tiny, so a process a core is faster than threads.
export TF_NUM_INTRAOP_THREADS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
