#!/usr/bin/env bash
# Makes a Python with torch for the CPU, transformers, vLLM, SGLang and LMCache, for tests and
# benchmarks. It needs micromamba, as PyPI's torch brings gigabytes of CUDA.
#
#   scripts/make_serving_env.sh DIR && TUTTI_TEST_SERVING_PYTHON=DIR/bin/python tests/run
set -euo pipefail
prefix=$(realpath -m "${1:?name a directory}")
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "micromamba is missing; install it" >&2; exit 1; }

[ -x "$prefix/bin/python" ] ||
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        python=3.12 pytorch-cpu=2.13 numpy pip
install() {
    "$prefix/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts \
        --root-user-action=ignore "$@"
}
install -r python/tests/serving-requirements.txt
# Their own lists of requirements are mostly CUDA too.
install --no-deps vllm==0.35.0 lmcache==0.5.7.post1 xgrammar==0.2.9 apache-tvm-ffi==0.1.16 \
    compressed-tensors==0.20.1 sglang==1.0.1
# LMCache's connector needs an older vLLM than ours. Only the tests of whole LMCache servers see it.
[ -d "$prefix/vllm-for-lmcache/vllm-0.33.0.dist-info" ] ||
    install --no-deps --upgrade --target "$prefix/vllm-for-lmcache" vllm==0.33.0
