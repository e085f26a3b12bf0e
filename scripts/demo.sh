#!/usr/bin/env bash
# Sets everything up, then trains, evaluates, exports and transcribes.
source "$(dirname "$0")/setup.sh" serve
tfasr demo "$@"
