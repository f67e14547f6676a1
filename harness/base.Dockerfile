# What every library's image starts from: Python and torch, whose wheels carry the CUDA runtime.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# The host's CA bundle lets builds pass through a proxy that has its own CA.
COPY ca-bundle.crt requirements.txt /opt/base/
ENV SSL_CERT_FILE=/opt/base/ca-bundle.crt PIP_CERT=/opt/base/ca-bundle.crt \
    VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    UV_NO_CACHE=1 UV_HTTP_TIMEOUT=300 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Another torch build, for drivers older than CUDA 13: cu126, for example.
ARG TORCH_BACKEND=
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && python3 -m venv /opt/venv \
 && pip install --no-cache-dir uv==0.14.0 \
 && uv pip install --compile-bytecode ${TORCH_BACKEND:+--torch-backend $TORCH_BACKEND} -r /opt/base/requirements.txt
