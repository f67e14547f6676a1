ARG BASE=loaderbench/base
FROM ${BASE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    g++ python3-dev pkg-config libopencv-dev libturbojpeg0-dev \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
COPY requirements.txt /opt/requirements.txt
RUN uv pip install --compile-bytecode -r /opt/requirements.txt
