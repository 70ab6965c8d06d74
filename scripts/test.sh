#!/usr/bin/env bash
# Set up and run the quick tests. Arguments go to pytest: `-m slow` runs the others, and `-m ""` all.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh dev
# Many containers set this, and every process that a test starts would then compile the source again.
unset PYTHONDONTWRITEBYTECODE
# Files are dealt out in their order, which begins with the cluster's. By default those with the
# fewest tests go last, and as they are the slowest, one process would finish long after the other.
exec .venv/bin/python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder \
  -m "not slow" "$@"
