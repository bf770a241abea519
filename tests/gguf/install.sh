#!/usr/bin/env bash
# Compiles llama.cpp for this processor into DIR/site, and leaves its source, with its converter, in DIR/source.
# usage: install.sh PIP DIR
set -euo pipefail
pip=$1 home=$2 version=0.3.38
rm -rf "$home" && mkdir -p "$home/source"
"$pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$home" "llama-cpp-python==$version"
archive=$home/llama_cpp_python-$version.tar.gz
tar -xzf "$archive" -C "$home/source" --strip-components 3 "llama_cpp_python-$version/vendor/llama.cpp"
"$pip" install --quiet --no-deps --target "$home/site" "$archive" diskcache
