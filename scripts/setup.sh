# The set-up that scripts/demo, scripts/test and .ci/run share. Source it from bash.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$root/build
venv=$build/venv

# Each line is a Debian package, and what it is on any other system.
demo_packages="\
g++                 GCC 12 or later
cmake               CMake 3.25 or later
ninja-build         Ninja
ccache              ccache
pkg-config          pkg-config
libasmjit-dev       asmjit, from 1.9 and before 1.18, with its CMake package
libcpuinfo-dev      cpuinfo (PyTorch's), with libcpuinfo.pc
libcli11-dev        CLI11
nlohmann-json3-dev  nlohmann-json
libcsv-dev          libcsv"

test_packages="$demo_packages
libgtest-dev        GoogleTest
libgmock-dev        GoogleMock
libzydis-dev        Zydis 4
libzycore-dev       Zycore
git                 git
ca-certificates     CA certificates
python3-dev         Python 3.10 or later, with its headers
python3-venv        Python's venv module"

clang_packages="\
clang               Clang 14 or later
libclang-rt-dev     Clang's sanitizer and libFuzzer runtimes
libomp-dev          LLVM's OpenMP runtime"

lint_packages="\
clang-format        clang-format 14
clang-tidy          clang-tidy 14"

# The tests build the library once for each package. With one compiler and ccache, it compiles once.
export CC=${CC:-gcc} CXX=${CXX:-g++} CMAKE_GENERATOR=Ninja
export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CMAKE_BUILD_PARALLEL_LEVEL

step() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# attempt COMMAND...: runs it, and leaves a failure for `conclude`, so that one run shows them all.
failures=()
attempt() { "$@" || failures+=("$*"); }
conclude() {
  ((${#failures[@]})) || { step "$1"; return; }
  step "FAILED"
  printf '  %s\n' "${failures[@]}"
  exit 1
}

# install_packages LIST: installs those that are missing, or says how to.
install_packages() {
  local package what missing=()
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get, so nothing is installed for you. The build needs:" >&2
    while read -r package what; do echo "  $what (Debian's $package)" >&2; done <<<"$1"
    return
  fi
  while read -r package what; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done <<<"$1"
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    echo "Some packages are missing. Install them, and run this again:" >&2
    echo "  sudo apt-get update && sudo apt-get install ${missing[*]}" >&2
    exit 1
  fi
  step "Installing ${missing[*]}"
  # A third party's broken repository must not stop packages that come from Debian's.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" \
    >/dev/null
}

# configure DIRECTORY [CMAKE_OPTION]...
configure() {
  cmake -S "$root" -B "$@" --log-level=WARNING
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
    if [[ -z ${PYTHON:-} ]] && command -v micromamba >/dev/null; then
      micromamba create -qy -p "$build/conda" --override-channels -c conda-forge \
        python=3.13 "pytorch-cpu$version" && python=$build/conda/bin/python
    fi
    "$python" -m venv --system-site-packages "$venv"
  fi
  "$venv/bin/pip" install -q --no-compile 'scikit-build-core>=1.0' "torch$version"
}

# install_python_package EXTRA: builds bagjit into $venv, with one of pyproject.toml's extras.
install_python_package() {
  source "$venv/bin/activate"
  pip install -q --no-compile --no-build-isolation --config-settings=build-dir=build/python \
    "${root}[$1]"
}

# Installs TorchRec into $venv, beside the PyTorch that it is built for. With any other, the tests
# that need it are listed as skipped, or fail if BAGJIT_REQUIRE_TORCHREC is set.
install_torchrec() {
  if [[ $("$venv/bin/python" -c 'import torch; print(torch.__version__)') == 2.14.* ]]; then
    "$venv/bin/pip" install -q --no-compile --no-deps -r "$root/scripts/torchrec-requirements.txt"
  else
    echo "SKIPPED: TorchRec 1.9 is not installed, because it needs PyTorch 2.14."
  fi
}
