# A stand-in for vllm/vllm-openai that runs on any x86-64 CPU, with the tiny models and the pretend device:
#   docker build -t localhost/cpu-vllm:dev hack/cpu-vllm
ARG BASE=python:3.12-slim
FROM ${BASE}

# For mirrors, local wheels and a shared download cache. None is needed.
ARG PIP_INDEX_URL
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG SSL_CERT_FILE
ARG UV_CACHE_DIR=/tmp/uv-cache

COPY image.sh packages.sh slim.sh strip_elf.py /opt/setup/
COPY shim /opt/setup/shim
COPY tiny /opt/setup/tiny
# One step, so that no layer keeps what slim.sh deletes.
RUN bash /opt/setup/image.sh 0.35.0 0.31.0

# A pod picks the other version by setting PATH.
ENV PATH=/opt/vllm-0.35.0/bin:$PATH \
    PRETEND_DEVICE=1
# The settings of vllm.env, which gives the reasons. USER and HOME let any uid run the server.
ENV USER=vllm \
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
