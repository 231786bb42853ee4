# The set-up that the scripts and .ci/run share. Source it from bash.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
venv=$build/venv

export CC=${CC:-gcc} CXX=${CXX:-g++}
CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CMAKE_BUILD_PARALLEL_LEVEL
# Packages are installed without bytecode, so with this each of the tests' processes would compile them.
unset PYTHONDONTWRITEBYTECODE

step() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

have() { command -v "$1" >/dev/null; }
stop() { echo "$*" >&2; exit 1; }

# attempt COMMAND...: runs it, and leaves a failure for `conclude`, so that one run shows them all.
failures=()
attempt() { "$@" || failures+=("$*"); }

# conclude VERDICT: ends the run. A script that fills `ran` and `skipped` gets them on the last line.
ran=()
skipped=()
conclude() {
  local account=""
  ((${#ran[@]} == 0)) || account=". Ran: $(joined "${ran[@]}"). Skipped: $(joined "${skipped[@]}")."
  ((${#failures[@]})) || { step "$1$account"; return; }
  printf '\nFailed: %s' "${failures[@]}"
  step "FAILED$account"
  exit 1
}
joined() {
  local text
  printf -v text '%s; ' "${@:-nothing}"
  echo "${text%; }"
}

source "$root/scripts/packages.sh"
use_build_tools

# configure DIRECTORY [CMAKE_OPTION]...
configure() {
  cmake -S "$root" -B "$@" --log-level=WARNING
}

# Notes the kernels that this processor cannot run, by asking the built bagjit-bench.
skip_missing_isas() {
  local isa
  for isa in avx2 avx512; do
    "$build/bin/bagjit-bench" forward --isa $isa --rows 16 --repeats 1 &>/dev/null ||
      skipped+=("the $isa kernels, which cannot run here")
  done
}

# run_ctest DIRECTORY [CTEST_OPTION]...
run_ctest() {
  ctest --test-dir "$@" --parallel "$CMAKE_BUILD_PARALLEL_LEVEL" --output-on-failure \
    --no-tests=error --timeout 600
}

# Makes $venv, with what building the Python package takes. Its PyTorch is that of $PYTHON, or
# conda-forge's CPU build if micromamba is there, or else PyPI's far larger build.
# `torch_version` narrows which release is fetched.
make_venv() {
  local version=${torch_version:->=2.10}
  if [[ ! -x $venv/bin/pip ]]; then
    local python=${PYTHON:-python3}
    if [[ -z ${PYTHON:-} ]] && have micromamba; then
      micromamba create -qy -p "$build/conda" --override-channels -c conda-forge \
        python=3.13 "pytorch-cpu$version" && python=$build/conda/bin/python
    fi
    # Debian's Python looks for pip only among the installed packages.
    local pip=("$unpacked"/usr/share/python-wheels/pip-*.whl)
    if [[ -e $pip ]]; then
      "$python" -m venv --system-site-packages --without-pip "$venv"
      "$venv/bin/python" "$pip/pip" install -q --no-index --ignore-installed "$pip"
    else
      "$python" -m venv --system-site-packages "$venv"
    fi
  fi
  "$venv/bin/pip" install -q --no-compile 'scikit-build-core>=1.0' "torch$version"
}

# install_python_package EXTRA: builds bagjit into $venv, with one of pyproject.toml's extras.
install_python_package() {
  source "$venv/bin/activate"
  local settings=(--config-settings=build-dir=build/python) headers
  headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
  headers=$unpacked${headers#"$unpacked"} # the interpreter may be the system's, or unpacked too
  if [[ -e $headers/Python.h ]]; then
    # Debian keeps pyconfig.h in a folder beside the other headers.
    local -x CPLUS_INCLUDE_PATH=${CPLUS_INCLUDE_PATH:+$CPLUS_INCLUDE_PATH:}$unpacked/usr/include
    settings+=("--config-settings=cmake.define.Python_INCLUDE_DIR=$headers")
  fi
  pip install -q --no-compile --no-build-isolation "${settings[@]}" "${root}[$1]"
}

# Installs TorchRec into $venv, beside the PyTorch that it is built for. With any other, the tests
# that need it are listed as skipped, or fail if BAGJIT_REQUIRE_TORCHREC is set.
install_torchrec() {
  if [[ $("$venv/bin/python" -c 'import torch; print(torch.__version__)') == 2.14.* ]]; then
    "$venv/bin/pip" install -q --no-compile --no-deps -r "$root/scripts/torchrec-requirements.txt"
  else
    skipped+=("TorchRec, which needs PyTorch 2.14")
  fi
}
