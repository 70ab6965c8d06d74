# The image for rayjob.yaml. In the checkout:
#
#   scripts/build_wheel.sh
#   docker build -f configs/cluster/Dockerfile -t YOUR_REGISTRY/shardline dist
#
# torch brings CUDA 13 with it, so the nodes need only NVIDIA's driver, 580 or later. The full Python
# image has the compiler that Triton needs, and the wget of KubeRay's probes.
FROM python:3.11
# GKE mounts the driver's libraries here, and leaves it to the image to find them.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=/usr/local/nvidia/bin:$PATH
COPY . /opt/shardline
WORKDIR /opt/shardline
RUN pip install --no-cache-dir -c constraints.txt "$(echo ./*.whl)[cluster]"
