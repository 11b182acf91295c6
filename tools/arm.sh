#!/usr/bin/env bash
# Run the tests of the kernels, and a short training, under QEMU, with the distribution's arm64 Python and PyPI's arm64 wheels. Both go in .tools/arm, with no need of root.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v qemu-aarch64 >/dev/null || { echo "This needs QEMU: apt-get install qemu-user"; exit 1; }
home=$PWD/.tools/arm

if ! cmp -s pyproject.toml "$home/installed"; then
    rm -rf "$home" && mkdir -p "$home"/{lists,archives}/partial && touch "$home/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State::Lists=$home/lists" -o "Dir::State::status=$home/status" -o "Dir::Cache=$home")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends -y python3 libstdc++6
    for package in "$home"/archives/*.deb; do dpkg -x "$package" "$home/root"; done
    version=$(readlink "$home/root/usr/bin/python3")
    .venv/bin/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' >"$home/wanted"
    .venv/bin/pip install -q --no-compile --target "$home/site" --python-version "${version#python}" --only-binary :all: \
        --platform=manylinux{2014,_2_27,_2_28}_aarch64 -r "$home/wanted" pytest hypothesis
    cp pyproject.toml "$home/installed"
fi

# LLVM would read the host's CPU, so it is told of Graviton 3's, which has both sdot and smmla. Most of the time goes in compiling, once.
export NUMBA_CPU_NAME=neoverse-v1 NUMBA_CPU_FEATURES=+neon NUMBA_NUM_THREADS=2 OPENBLAS_CORETYPE=ARMV8
export PYTHONPATH=$PWD:$home/site HF_HUB_OFFLINE=1 PYTHONDONTWRITEBYTECODE=
qemu-aarch64 -L "$home/root" -cpu max,sve256=on,pauth-impdef=on "$home/root/usr/bin/python3" -m pytest -v -p no:cacheprovider \
    tests/01_kernels/test_{bytes,kernels,many_threads}.py \
    -k "${1:-(equation or saturates or same_bits or short_training or float16 or nan) and not resumed and not avx512}"
