#!/usr/bin/env bash
# Also runs the manual's commands that train, export and profile, on tiny models. Arguments go to pytest.
TFASR_WHOLE_MANUAL=1 exec "$(dirname "$0")/../test.sh" tests/test_manual.py --dist load "$@"
