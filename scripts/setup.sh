#!/usr/bin/env bash
# Sourced by the other scripts: installs tfasr, with the extras in $1, into $VENV and puts that on the PATH.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv="${VENV:-.venv}"
[ -x "$venv/bin/uv" ] || { "${PYTHON:-python3}" -m venv "$venv" && "$venv/bin/python" -m pip install --quiet uv; }
"$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --editable ".${1:+[$1]}"
PATH="$(cd "$venv/bin" && pwd):$PATH"
