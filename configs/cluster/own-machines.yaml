# Machines of your own, reached by ssh. They need Python 3.11 or later with venv, rsync and a GPU
# driver. Fill in the addresses and the user, then in the checkout:
#
#   scripts/build_wheel.sh
#   ray up configs/cluster/own-machines.yaml
#   ray submit configs/cluster/own-machines.yaml scripts/submit.py -- quantize MODEL ...
cluster_name: shardline

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

# Only the wheel and the tested versions travel.
file_mounts:
  ~/shardline-dist: ./dist

setup_commands:
  - test -x ~/shardline-venv/bin/python || python3 -m venv ~/shardline-venv
  - grep -q shardline-venv ~/.bashrc || echo 'export PATH=~/shardline-venv/bin:$PATH' >> ~/.bashrc
  - cd ~/shardline-dist && ~/shardline-venv/bin/pip install -q -c constraints.txt "$(echo ./*.whl)[cluster]"
  - cd ~/shardline-dist && ~/shardline-venv/bin/pip install -q --force-reinstall --no-deps ./*.whl

# The launcher's own commands begin by ending every Ray process on the machine, other people's too.
# These leave a running node as it is. Ray's newer autoscaler never starts the listed machines.
head_start_ray_commands:
  - >-
    ray health-check --address 127.0.0.1:6379 2>/dev/null ||
    (ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port 6379 --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml)
worker_start_ray_commands:
  - >-
    grep -qsaE "gcs-address=$RAY_HEAD_IP:637[9]" /proc/[0-9]*/cmdline ||
    (ulimit -n 65536; ray start --address $RAY_HEAD_IP:6379 --disable-usage-stats)
