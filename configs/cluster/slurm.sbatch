#!/usr/bin/env bash
# A Ray cluster for the length of one Slurm job. With Shardline's environment active:
#
#   sbatch configs/cluster/slurm.sbatch quantize MODEL --data rows.jsonl --out DIR --device cuda
#
# sbatch's own flags override the lines below. A job that is requeued resumes.
#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=512G
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --requeue
set -euo pipefail

head=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '{print $1; exit}')
export RAY_ADDRESS=$head:$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 HEAD_NODE=$SLURMD_NODENAME

# Ray would count the whole machine's cores and memory, not the job's share of them.
start_node() {
  local flags=(
    --block --disable-usage-stats
    --node-ip-address "$(getent ahostsv4 "$SLURMD_NODENAME" | awk '{print $1; exit}')"
    --num-cpus "$SLURM_CPUS_ON_NODE" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" --resources '{"TPU": 0}'
    --object-store-memory 1000000000
  )
  ((${SLURM_MEM_PER_NODE:-0} == 0)) || flags+=(--memory "$((SLURM_MEM_PER_NODE << 20))")
  if [[ $SLURMD_NODENAME == "$HEAD_NODE" ]]; then
    exec ray start --head --port "${RAY_ADDRESS##*:}" --include-dashboard false "${flags[@]}"
  fi
  exec ray start --address "$RAY_ADDRESS" "${flags[@]}"
}
export -f start_node
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 \
  bash -c start_node &
nodes=$!
trap 'kill "$nodes" 2>/dev/null || true' EXIT

python - <<'WAITING'
import os, sys, time
import ray

deadline = time.monotonic() + 600
wanted = int(os.environ["SLURM_JOB_NUM_NODES"])
while not ray.is_initialized() or sum(node["Alive"] for node in ray.nodes()) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"error: Ray did not start on all {wanted} nodes in ten minutes")
    time.sleep(2)
    try:
        ray.init(_node_ip_address=os.environ["RAY_ADDRESS"].split(":")[0], ignore_reinit_error=True)
    except (ConnectionError, RuntimeError):
        continue
WAITING
python -m orchestrator "$@"
