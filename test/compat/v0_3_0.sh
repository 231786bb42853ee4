#!/usr/bin/env bash
# A script written against bagjit-model 0.3.0. Never edit it: see README.md.
# Its arguments are that program and test/fixtures/models.
set -Eeuo pipefail
program=$(realpath "$1") base=$(realpath "$2/ranker.safetensors") delta=$(realpath "$2/ranker_delta.safetensors")
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
trap 'echo "v0_3_0.sh:$LINENO failed" >&2' ERR

model() { "$program" "$@" >report.txt; }
reports() { grep -qE "\"$1\": *$2" report.txt || { cat report.txt; return 1; }; }
exits() { local status=0; model "${@:2}" 2>error.txt || status=$?; ((status == $1)); }
version_of() { model inspect "$1" --json && grep -oE '"version": *"[0-9a-f]{16}"' report.txt; }
# npy TYPE SHAPE BYTES
npy() { printf "\x93NUMPY\1\0\x76\0%-117s\n$3" "{'descr': '$1', 'fortran_order': False, 'shape': ($2), }"; }

model inspect "$base" --json
reports version '"1665cfd644373ec1"'
reports name '"vocabulary"'
model verify "$base" "$delta"
model verify "$delta"
model compact "$base" "$delta" --output next.safetensors --progress 2>progress.txt
version=$(version_of "$delta")
[[ $(version_of next.safetensors) == "$version" ]]

head -c -1 "$base" >short.safetensors
exits 1 verify short.safetensors
exits 1 verify next.safetensors "$delta"
exits 2 compact "$base" "$delta"

npy '<f4' '2, 1' '\0\0\x80\x3f\0\0\0\x40' >users.npy # 1 and 2
npy '<i8' '2,' '\7\0\0\0\0\0\0\0\5\0\0\0\0\0\0\0' >ids.npy
printf layers >mlp
model import users.npy words=users.npy --format users=bf16 --ids users=ids.npy --hashed words \
  --feature user=users --feature title=words --pooling title=mean --attach mlp=mlp \
  --output imported.safetensors
model verify imported.safetensors
model inspect imported.safetensors --json
reports format '"bf16"'
reports keys '"hashed"'
reports keys '"ids"'
reports pooling '"mean"'
