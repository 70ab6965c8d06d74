# The image for rayjob.yaml. In the checkout:
#
#   scripts/build_wheel.sh
#   docker build -f configs/cluster/Dockerfile -t YOUR_REGISTRY/shardline dist
FROM python:3.11
COPY . /opt/shardline
WORKDIR /opt/shardline
RUN pip install --no-cache-dir -c constraints.txt "$(echo ./*.whl)[cluster]"
