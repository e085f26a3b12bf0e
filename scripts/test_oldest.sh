#!/usr/bin/env bash
# Runs the tests with every dependency at its lower bound in pyproject.toml. Arguments go to pytest.
VENV="${VENV:-.venv-oldest}" UV_RESOLUTION=lowest-direct exec "$(dirname "$0")/test.sh" "$@"
