#!/usr/bin/env bash
# Make the check's environment: vLLM's own wheel, without the gigabytes that only its kernels need.
set -euo pipefail
cd "$(dirname "$0")/../.."

here=scripts/vllm_check
env=${SHARDLINE_VLLM_ENV:-.venv-vllm}
wanted=$(cat constraints.txt $here/requirements.txt $here/setup.sh | cksum)
[[ "$(cat "$env/installed" 2>/dev/null)" != "$wanted" ]] || exit 0

echo "installing vLLM into $env" >&2
[[ -x $env/bin/python ]] || "${PYTHON:-python3}" -m venv "$env"
install=("$env/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
"${install[@]}" --no-warn-conflicts -c constraints.txt -r $here/requirements.txt
# Humming's Python half says which layers its kernels take.
"${install[@]}" --no-deps vllm==0.35.0 humming-kernels==0.1.20
find "$env"/lib/python*/site-packages/vllm -name '*.so' -delete
echo "$wanted" >"$env/installed"
