# A head that keeps the export, and GPU nodes that start when a job asks for workers. In the checkout:
#
#   scripts/build_wheel.sh
#   ray up configs/cluster/aws.yaml
#   ray submit configs/cluster/aws.yaml scripts/submit.py -- quantize MODEL --workers 16 ...
#   ray rsync-down configs/cluster/aws.yaml DIR .    # before `ray down`, which deletes the disks
cluster_name: shardline
max_workers: 4
idle_timeout_minutes: 10

# With no ImageId, Ray takes the region's Deep Learning image, which has the GPU driver.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6in.4xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1500, VolumeType: gp3, Throughput: 1000, Iops: 4000}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      # A run outlives the loss of a node. Remove this for on-demand machines.
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 2000, VolumeType: gp3, Throughput: 1000, Iops: 4000}

# Only the wheel and the tested versions travel.
file_mounts:
  ~/shardline-dist: ./dist

# The image's own Python may be older than 3.11, so uv fetches one.
setup_commands:
  - >-
    test -x ~/shardline-venv/bin/python ||
    (python3 -m pip install -q --target ~/uv uv && ~/uv/bin/uv venv -q --seed --python 3.11 ~/shardline-venv)
  - grep -q shardline-venv ~/.bashrc || echo 'export PATH=~/shardline-venv/bin:$PATH' >> ~/.bashrc
  - cd ~/shardline-dist && ~/shardline-venv/bin/pip install -q -c constraints.txt "$(echo ./*.whl)[cluster]"
  - cd ~/shardline-dist && ~/shardline-venv/bin/pip install -q --force-reinstall --no-deps ./*.whl
head_setup_commands:
  - ~/shardline-venv/bin/pip install -q boto3
worker_setup_commands: []

head_start_ray_commands:
  - >-
    ray health-check --address 127.0.0.1:6379 2>/dev/null ||
    (ulimit -n 65536; ray start --head --port 6379 --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml)
worker_start_ray_commands:
  - >-
    grep -qsaE "gcs-address=$RAY_HEAD_IP:637[9]" /proc/[0-9]*/cmdline ||
    (ulimit -n 65536; ray start --address $RAY_HEAD_IP:6379 --disable-usage-stats)
