# From the repository's root:
#   docker build -f k8s/Dockerfile -t sameseed:0.2.0-cuda .
#   docker build -f k8s/Dockerfile -t sameseed:0.2.0-cpu --build-arg DEVICE=cpu --build-arg TORCH_INDEX=URL .
ARG BASE=python:3.11-slim-bookworm
ARG DEVICE=cuda

FROM ${BASE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# torch's default build includes the libraries of CUDA 13. The node must have NVIDIA driver 580 or later.
# gcc is for Triton, which compiles a C launcher when it first runs.
FROM ${BASE} AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/sameseed/
RUN pip install --no-cache-dir --constraint /opt/sameseed/constraints.txt torch
# As in NVIDIA's own images. Some clusters, GKE among them, mount the driver in this folder.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

# TORCH_INDEX is the index of CPU builds that PyTorch's install page gives, or your mirror of it.
FROM ${BASE} AS cpu
ARG TORCH_INDEX
COPY constraints.txt /opt/sameseed/
RUN pip install --no-cache-dir --constraint /opt/sameseed/constraints.txt --no-deps \
    --index-url "${TORCH_INDEX:?DEVICE=cpu needs the build argument TORCH_INDEX}" torch

FROM ${DEVICE}
# KubeRay's probes run wget, bash and grep.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home sameseed \
    && install --directory --owner sameseed /models
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /opt/sameseed/constraints.txt "$(echo /wheel/*.whl)[s3,gcs]"

USER 1000
WORKDIR /home/sameseed
ENV HF_HOME=/models
EXPOSE 8000
CMD ["sameseed", "serve", "--host", "0.0.0.0"]
