#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs the demo in each, outside the checkout.
set -euo pipefail
repository="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv wheel
"${PYTHON:-python3}" -m venv git
wheel/bin/pip wheel --quiet --no-deps "git+file://$repository"
wheel/bin/pip install --quiet ./tfasr-*.whl
git/bin/pip install --quiet "git+file://$repository"
for install in wheel git; do
  "$install/bin/tfasr" demo "runs/$install" "$@"
done
