#!/usr/bin/env bash
# A script written against bagjit-bench 0.1.0. Never edit it: see README.md.
set -Eeuo pipefail
program=$(realpath "$1")
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
trap 'echo "v0_1_0.sh:$LINENO failed" >&2' ERR

bench() { "$program" "$@" --repeats 1 --json >report.json; }
reports() { grep -qE "\"$1\": *$2" report.json || { cat report.json; return 1; }; }
exits() { local status=0; "$program" "${@:2}" 2>error.txt || status=$?; ((status == $1)); }
# ends_with FILE BYTES: a file of one tensor ends with that tensor's values.
ends_with() { cmp <(tail -c "$(printf "$2" | wc -c)" "$1") <(printf "$2"); }

# Rows of 1, 2 and 4 in bf16; the bags [0, 2] and [1]; their gradients 1 and 2.
header='{"indices":{"dtype":"I16","shape":[3],"data_offsets":[0,6]},
"offsets":{"dtype":"I16","shape":[3],"data_offsets":[6,12]},
"weight":{"dtype":"BF16","shape":[3,1],"data_offsets":[12,18]},
"grad_output":{"dtype":"BF16","shape":[2,1],"data_offsets":[18,22]}}'
{
  printf '\0\2\0\0\0\0\0\0%-512s' "$header"
  printf '\0\0\2\0\1\0\0\0\2\0\3\0\x80\x3f\x00\x40\x80\x40\x80\x3f\x00\x40'
} >trace.safetensors
files=(--input trace.safetensors --output out.safetensors)

bench forward "${files[@]}" --check --isa portable --threads 2
ends_with out.safetensors '\xa0\x40\x00\x40' # 5, 2
reports isa '"portable"'
reports threads 2
reports check '"passed"'
reports checksum '"[0-9a-f]{16}"'
reports ns_per_lookup '[0-9]'
reports us_per_call '[0-9]'

bench forward "${files[@]}" --mode mean --padding-idx 1 --dtype fp32 --out-dtype fp16
ends_with out.safetensors '\x00\x41\x00\x00' # 2.5, 0
bench backward "${files[@]}" --scale-grad-by-freq --skip-bad-indices
ends_with out.safetensors '\x80\x3f\x00\x40\x80\x3f' # 1, 2, 1
bench train "${files[@]}" --optimizer sgd --lr 0.25 --steps 2 --rounding nearest
ends_with out.safetensors '\x00\x3f\x80\x3f\x60\x40' # 0.5, 1, 3.5

small=(--rows 50 --width 8 --bags 4 --bag-length 3 --seed 1)
bench forward "${small[@]}" --distribution uniform,zipf --weighted --format int8,int4-tbe --check
bench backward "${small[@]}" --sparse --mode max --check
bench train "${small[@]}" --optimizer rowwise-adagrad,partial-rowwise-lamb,lars --lr 0.1 --eps 1e-6 \
  --beta1 0.8 --beta2 0.9 --eta 0.01 --momentum 0.5 --weight-decay 0.1 --decay l2 --clip 1 \
  --grad-scale 2 --max-row-norm 3 --check
bench train --preset dlrm-v2 --max-rows 20 --bags 2
bench quantize --rows 50 --width 8 --format int2 --output packed.safetensors
bench norm --norm layer,rms --tokens 4 --width 8 --backward --check
bench input-block --rows 50 --tokens 4 --width 8 --check
bench tune "${small[@]}"
reports setting '"BAGJIT_PREFETCH='

BAGJIT_ISA=portable BAGJIT_VERBOSE=1 bench forward "${small[@]}" 2>error.txt
reports isa '"portable"'
grep -q portable error.txt
BAGJIT_PREFETCH=l2:32 BAGJIT_PERF_MAP=0 BAGJIT_DUMP=kernels bench forward "${small[@]}"
grep -q '"portable"' report.json || compgen -G 'kernels/*.bin' >/dev/null

[[ $("$program" --version) =~ [0-9]+\.[0-9]+\.[0-9]+ ]]
exits 2 forward --no-such-flag
exits 1 forward --input report.json
[[ -s error.txt ]]
