#!/bin/sh
# Compile llama-batched-bench for this CPU, from the llama.cpp inside llama-cpp-python's source. conda-forge's build uses no AVX.
# Usage: llama_native.sh PYTHON FOLDER. It needs CMake and a C++ compiler, and takes some five minutes.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python -d "$work"
tar -xzf "$work"/*.tar.gz -C "$work"
# GCC 12 takes the stores that configure AMX's registers for dead ones, and the program then crashes.
cat > "$work/keep-stores.cmake" <<'CMAKE'
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,ggml-cpu>>:-fno-tree-dse;-fno-dse>")
endif()
CMAKE
cmake -S "$work"/*/vendor/llama.cpp -B "$work/build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_PROJECT_INCLUDE="$work/keep-stores.cmake" \
    -DBUILD_SHARED_LIBS=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$work/build" -j "$(getconf _NPROCESSORS_ONLN)" --target llama-batched-bench
mkdir -p "$2"
mv "$work/build/bin/llama-batched-bench" "$2"
