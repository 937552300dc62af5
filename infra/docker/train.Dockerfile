# Training on NVIDIA GPUs; the same image serves as the head and on CPU nodes.
#   docker build -f infra/docker/train.Dockerfile -t longrein-train .
FROM python:3.11-slim-bookworm

# wget is for KubeRay's probes, rsync for Ray's cluster launcher, and EGL for videos. JAX brings its own CUDA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget rsync libegl1 libgl1 libgl1-mesa-dri \
    && rm -rf /var/lib/apt/lists/*
COPY . /opt/longrein
RUN pip install --no-cache-dir --constraint /opt/longrein/constraints.txt '/opt/longrein[cuda]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
CMD ["longrein", "doctor"]
