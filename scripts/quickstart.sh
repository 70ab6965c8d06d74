#!/usr/bin/env bash
# Set up, quantize a small model on two workers, and let stock transformers generate from it.
# The first argument is the output folder; by default, a new one under out/.
set -euo pipefail
out=${1:+$(realpath -m "$1")}
cd "$(dirname "$0")/.."

scripts/setup.sh
out=${out:-out/quickstart-$(date +%Y%m%d-%H%M%S)}
.venv/bin/shardline quantize HuggingFaceTB/SmolLM2-135M-Instruct \
  --data configs/sample.jsonl --out "$out" --scheme W4A16 --workers 2
.venv/bin/python examples/generate.py "$out" "Why is the sky blue?"
