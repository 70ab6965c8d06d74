# A head without GPUs, and GPU nodes that start when a job asks for them. Name the image below. Then
# in the checkout:
#
#   scripts/build_wheel.sh
#   ray up configs/cluster/aws.yaml
#   ray submit configs/cluster/aws.yaml scripts/submit.py -- \
#       quantize MODEL --data s3://BUCKET/rows.jsonl --out s3://BUCKET/DIR --device cuda --workers 16
#
# `ray up` sends the cluster's token to every node, and gives the head a role that may use S3.
# Workers borrow that role's keys from the driver.
cluster_name: shardline
max_workers: 4
idle_timeout_minutes: 5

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
      InstanceType: m6in.2xlarge
      # Ray's default is Ubuntu 18.04, on which torch does not install. Look up the region's own:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image YOUR_AMI
      # An export that goes to a folder and not to a bucket needs its own size more.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      # A run outlives the loss of a node. Remove this for on-demand machines.
      InstanceMarketOptions:
        MarketType: spot
        SpotOptions: {SpotInstanceType: one-time, InstanceInterruptionBehavior: terminate}
      # Scratch goes to the machine's own NVMe disks, which the image mounts.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500}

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
  - grep -q AWS_REGION ~/.bashrc || echo 'export AWS_REGION=us-west-2' >> ~/.bashrc
# torch is built for CUDA 13, which needs driver 580. A node with an older one never joins.
worker_setup_commands:
  - test "$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -1 | cut -d. -f1)" -ge 580

head_start_ray_commands:
  - >-
    ray health-check --address 127.0.0.1:6379 2>/dev/null ||
    (ulimit -n 65536; ray start --head --port 6379 --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml)
worker_start_ray_commands:
  - >-
    grep -qsaE "gcs-address=$RAY_HEAD_IP:637[9]" /proc/[0-9]*/cmdline ||
    (ulimit -n 65536; test -w /opt/dlami/nvme && export TMPDIR=/opt/dlami/nvme;
    ray start --address $RAY_HEAD_IP:6379 --disable-usage-stats --object-store-memory 4000000000 &&
    setsid --fork bash ~/shardline-dist/spot_notice.sh $RAY_HEAD_IP:6379 >/tmp/spot_notice.log 2>&1)
