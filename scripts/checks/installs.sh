#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, outside the checkout. Each runs the demo, and then serves
# its export. Arguments go to `tfasr demo`.
set -euo pipefail
repository="$(cd "$(dirname "$0")/../.." && pwd)"
scratch="$(mktemp -d)"
port="${PORT:-8765}"
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet uv
tools/bin/pip wheel --quiet --no-deps "git+file://$repository"
declare -A sources=([wheel]="file://$scratch/$(echo tfasr-*.whl)" [git]="git+file://$repository")

for install in wheel git; do
  "${PYTHON:-python3}" -m venv --without-pip "$install"
  tools/bin/uv pip install --quiet --python "$install/bin/python" "tfasr[serve] @ ${sources[$install]}"
  "$install/bin/tfasr" demo "runs/$install" "$@"

  "$install/bin/tfasr" serve "runs/$install/saved_model" --port "$port" &
  request=(curl --silent --show-error --fail --noproxy '*')
  "${request[@]}" --retry 120 --retry-delay 1 --retry-connrefused --output /dev/null "http://127.0.0.1:$port/" 2>/dev/null
  recordings=("$install"/lib/python*/site-packages/tfasr/demo/audio/*)
  "${request[@]}" -F "file=@${recordings[0]}" -F response_format=text "http://127.0.0.1:$port/v1/audio/transcriptions" |
    cut -c 1-100 | sed "s/^/$install serves: /"
  kill $! && wait $!
done
