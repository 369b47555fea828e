#!/bin/bash
# slim.sh VENV: deletes what vLLM never loads on a CPU, to keep the image small.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cd "$1"/lib/python3.*/site-packages
find vllm -name '*.so' -delete
rm -rf vllm/vllm-rs vllm/third_party/{deep_gemm,fmha_sm100} \
  triton/backends/*/{bin,lib,include} triton/instrumentation \
  torch/{include,test} torch/bin/{test_*,*Test} cv2 opencv_python_headless*
"$1/bin/python" "$here/strip_elf.py" triton/_C/*.so torch/lib/libtorch_cpu.so
