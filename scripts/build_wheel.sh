#!/usr/bin/env bash
# Fill dist/, or the folder given, with what a cluster's nodes need: the wheel, the tested
# versions and their scripts.
set -euo pipefail
out=${1:+$(realpath -m "$1")}
cd "$(dirname "$0")/.."
out=${out:-$PWD/dist}

# setuptools would keep files of earlier builds, so it gets a copy of the sources.
sources=$(mktemp -d)
trap 'rm -rf "$sources"' EXIT
cp -RL pyproject.toml README.md LICENSE orchestrator workers "$sources"
mkdir -p "$out"
rm -f "$out"/shardline-*.whl
"${PYTHON:-python3}" -m pip wheel --quiet --disable-pip-version-check --no-deps -w "$out" "$sources"
cp constraints.txt scripts/submit.py scripts/spot_notice.sh "$out"
