# The targets are `gaudi` (the default), `gaudi-optimum` and `cpu`. The docs describe the build arguments.

ARG HABANA_VERSION=1.24.1
ARG PYTORCH_VERSION=2.11.0
ARG GAUDI_OS=ubuntu24.04
ARG CPU_BASE=docker.io/library/debian:bookworm-slim

FROM ${CPU_BASE} AS cpu

# g++ is needed at run time, because the first launch compiles the kernels for the host's processor.
# Debian's archive drops a version once it is patched, so a pin would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The +cpu suffix keeps pip from choosing the CUDA build, which is several GB.
ARG CPU_TORCH=2.13.0+cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --index-url "${CPU_TORCH_INDEX}" "torch==${CPU_TORCH}"

ARG EXTRAS=otel
COPY . /tmp/source
RUN python3 /tmp/source/deploy/image/install.py "/tmp/source[${EXTRAS}]" \
    && ln -s "$(command -v text-generation-launcher)" /tgi-entrypoint.sh \
    && rm -rf /tmp/source

ENV DEVICE=cpu \
    HF_HOME=/data \
    COMPILE_CACHE=/data/tgi-hpu \
    PORT=80
WORKDIR /usr/src
EXPOSE 80
HEALTHCHECK --interval=15s --timeout=10s --start-period=2h CMD ["python3", "-m", "tgi_launcher.health"]
ENTRYPOINT ["text-generation-launcher"]
CMD ["--json-output"]

# Intel tags each release's image as `latest`, and puts the version in the image's name.
# hadolint ignore=DL3007
FROM vault.habana.ai/gaudi-docker/${HABANA_VERSION}/${GAUDI_OS}/habanalabs/pytorch-installer-${PYTORCH_VERSION}:latest AS gaudi

# Install into the system's Python, because Intel's torch is installed there.
ARG EXTRAS=otel
COPY . /tmp/source
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 /tmp/source/deploy/image/install.py "/tmp/source[${EXTRAS}]" \
    && ln -s "$(command -v text-generation-launcher)" /tgi-entrypoint.sh \
    && rm -rf /tmp/source

# DEVICE=hpu makes a missing card an error. PT_HPU_LAZY_MODE stays unset, or it would override
# ENABLE_HPU_GRAPH.
ENV DEVICE=hpu \
    HABANA_VISIBLE_DEVICES=all \
    OMPI_MCA_btl_vader_single_copy_mechanism=none \
    PT_HPU_WEIGHT_SHARING=0 \
    HF_HOME=/data \
    COMPILE_CACHE=/data/tgi-hpu \
    PORT=80
WORKDIR /usr/src
EXPOSE 80
HEALTHCHECK --interval=15s --timeout=10s --start-period=2h CMD ["python3", "-m", "tgi_launcher.health"]
ENTRYPOINT ["text-generation-launcher"]
CMD ["--json-output"]

# optimum-habana pins transformers to 4.55, so it is not in the default image.
FROM gaudi AS gaudi-optimum
COPY . /tmp/source
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 /tmp/source/deploy/image/install.py "/tmp/source[optimum-habana]" \
    && rm -rf /tmp/source

# The last stage is the default.
FROM gaudi AS default
