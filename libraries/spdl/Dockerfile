ARG BASE=loaderbench/base
FROM ${BASE}
COPY requirements.txt /opt/requirements.txt
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends libavdevice59 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && uv pip install --compile-bytecode -r /opt/requirements.txt
