#!/usr/bin/env bash
# Make .venv and install Shardline in it, with the extras named in the first argument.
set -euo pipefail
cd "$(dirname "$0")/.."

target=".${1:+[$1]}"
stamp=".venv/installed${1:+-$1}"
wanted=$(cat pyproject.toml constraints.txt | cksum)
[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
if [[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]]; then
  echo "installing into .venv" >&2
  .venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e "$target"
  echo "$wanted" >"$stamp"
fi
