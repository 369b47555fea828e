# A stand-in for vllm/vllm-openai that runs on any x86-64 CPU, with the test model baked in:
#   docker build -t localhost/cpu-vllm:dev hack/cpu-vllm
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG VLLM_VERSION=0.35.0

# For mirrors, local wheels and a shared download cache. None is needed.
ARG PIP_INDEX_URL
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG SSL_CERT_FILE
ARG UV_CACHE_DIR=/tmp/uv-cache
ARG HF_ENDPOINT
ARG HF_HUB_DISABLE_XET
ARG HF_HUB_DOWNLOAD_TIMEOUT
ARG HF_HUB_ETAG_TIMEOUT

ENV HF_HOME=/opt/models
COPY packages.sh slim.sh strip_elf.py fetch_model.py /opt/setup/
COPY shim /opt/setup/shim
# One step, so that no layer keeps what slim.sh deletes. Without bytecode a pod takes twice as long to start.
RUN python3 -m venv /tmp/uv \
 && /tmp/uv/bin/pip install --no-cache-dir 'uv>=0.9' \
 && python3 -m venv --without-pip /opt/vllm \
 && env PATH="/tmp/uv/bin:$PATH" UV_LINK_MODE=copy ${PIP_INDEX_URL:+UV_DEFAULT_INDEX=$PIP_INDEX_URL} \
      bash /opt/setup/packages.sh /opt/vllm "$VLLM_VERSION" \
 && bash /opt/setup/slim.sh /opt/vllm \
 && cp -r /opt/setup/shim/. /opt/vllm/lib/python3.*/site-packages \
 && /opt/vllm/bin/python -c 'import compileall, re, sysconfig; \
unused = re.compile("/tests?/|/transformers/models/(?!auto|llama|gpt2).*/modeling_"); \
[compileall.compile_dir(sysconfig.get_path(name), quiet=2, rx=unused, workers=0) for name in ("stdlib", "purelib")]' \
 && /opt/vllm/bin/python /opt/setup/fetch_model.py \
 && chmod -R a+rX /opt/models /opt/vllm/lib/python3.*/site-packages/cpushim* \
 && rm -rf /tmp/* /opt/models/xet

# The settings of vllm.env, which gives the reasons. USER and HOME let any uid run the server.
ENV PATH=/opt/vllm/bin:$PATH \
    USER=vllm \
    HOME=/tmp \
    VLLM_TARGET_DEVICE=cpu \
    CUDA_VISIBLE_DEVICES= \
    TRITON_INTERPRET=1 \
    VLLM_ENABLE_V1_MULTIPROCESSING=0 \
    OMP_NUM_THREADS=1 \
    VLLM_CPU_OMP_THREADS_BIND=nobind \
    VLLM_HOST_IP=127.0.0.1 \
    GLOO_SOCKET_IFNAME=lo \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_OFFLINE=1
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
