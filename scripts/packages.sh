# The system packages that the scripts need, and how they get them. setup.sh sources it.

# Each line is a Debian package, and what it is on any other system.
demo_packages="\
g++                 GCC 12 or later
cmake               CMake 3.25 or later
ninja-build         Ninja, or Make
ccache              ccache, optionally
libasmjit-dev       asmjit 1.9 or later, or its source in BAGJIT_ASMJIT_SOURCE
libcpuinfo-dev      PyTorch's cpuinfo, or its source in BAGJIT_CPUINFO_SOURCE
nlohmann-json3-dev  nlohmann-json 3.11 or later, or its source in BAGJIT_JSON_SOURCE
libcli11-dev        CLI11"

test_packages="$demo_packages
pkg-config          pkg-config
libcsv-dev          libcsv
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

# The hash tables that bagjit-ids is timed beside. Debian 12's default Boost is too old.
boost=libboost-dev
if grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then boost=libboost1.81-dev; fi
rival_packages="\
libabsl-dev         abseil
$boost              Boost 1.81 or later"

lint_packages="\
clang-format        clang-format 14
clang-tidy          clang-tidy 14"

# Where packages are unpacked without root.
unpacked=$build/packages/root

is_present() {
  [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]] && return
  [[ -e $unpacked/.has/$1 ]] && return
  case $1 in
    libasmjit-dev) [[ -n ${BAGJIT_ASMJIT_SOURCE:-} ]] ;;
    libcpuinfo-dev) [[ -n ${BAGJIT_CPUINFO_SOURCE:-} ]] ;;
    nlohmann-json3-dev) [[ -n ${BAGJIT_JSON_SOURCE:-} ]] ;;
    # Root takes Debian's own. Any other user has found these some other way.
    g++) ((EUID != 0)) && have "$CXX" ;;
    cmake | git | pkg-config) ((EUID != 0)) && have "$1" ;;
    *) false ;;
  esac
}

# install_packages LIST: installs those that are missing. Without root, it unpacks them in build/.
install_packages() {
  local package what missing=()
  if ! have apt-get; then
    echo "This system has no apt-get, so nothing is fetched for you. The build needs:" >&2
    while read -r package what; do echo "  $what (Debian's $package)" >&2; done <<<"$1"
    return
  fi
  while read -r package what; do is_present "$package" || missing+=("$package"); done <<<"$1"
  ((${#missing[@]})) || return 0
  if ((EUID == 0)); then
    step "Installing ${missing[*]}"
    # A third party's broken repository must not stop packages that come from Debian's.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-remove \
      "${missing[@]}" >/dev/null
  else
    unpack_packages "${missing[@]}"
  fi
  use_build_tools
}

# unpack_packages PACKAGE...: with whatever they need that the system lacks.
unpack_packages() {
  local state=$build/packages/apt file
  local advice="Install them, and run this again: sudo apt-get update && sudo apt-get install $*"
  # Compilers look for their own files in fixed places.
  [[ ! " $* " =~ \ (g\+\+|clang[a-z-]*|libclang-rt-dev|libomp-dev)\  ]] ||
    stop "Some packages are missing, and a compiler's need root. $advice"
  step "Unpacking $* in ${unpacked#"$root"/}"
  mkdir -p "$state"/{lists,archives}/partial "$unpacked/.has"
  local apt=(apt-get -qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state"
    -o Debug::NoLocking=1)
  # The system's hooks would clean up folders that only root may write.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$state/no-hooks"
  "${apt[@]}" -c "$state/no-hooks" update || true
  "${apt[@]}" install -y --download-only --no-install-recommends "$@" >/dev/null ||
    stop "apt could not download the missing packages. $advice"
  for file in "$state"/archives/*.deb; do
    dpkg -x "$file" "$unpacked"
    rm "$file"
  done
  # A link to a file of an installed package must lead to the system's.
  while read -r file; do
    local target=$(realpath -m "$file")
    [[ ! -e ${target#"$unpacked"} ]] || ln -sfn "${target#"$unpacked"}" "$file"
  done < <(find "$unpacked" -xtype l)
  (cd "$unpacked/.has" && touch -- "$@")
}

# Makes the unpacked packages visible, and takes Ninja and ccache where they exist.
use_build_tools() {
  local usr=$unpacked/usr
  if [[ -d $usr && :$PATH: != *:$usr/bin:* ]]; then
    export PATH=$PATH:$usr/bin
    export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$usr
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$usr/lib/x86_64-linux-gnu:$usr/lib
  fi
  if have ninja; then export CMAKE_GENERATOR=Ninja; fi
  # The tests build the library once for each package. With ccache, it compiles once.
  if have ccache; then export CMAKE_{C,CXX}_COMPILER_LAUNCHER=ccache; fi
}

debian_mirror() {
  local mirrors=${DEBIAN_MIRROR:-}
  if [[ -z $mirrors ]] && have apt-get; then
    mirrors=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')
  fi
  [[ -n $mirrors ]] || stop "apt knows no Debian mirror. Set DEBIAN_MIRROR to the URL of one."
  mirrors=${mirrors%%$'\n'*}
  echo "${mirrors%/}"
}

# Puts ONNX Runtime's headers and library in build/onnxruntime, and sets `onnx_options` for CMake.
# Debian 12 lacks them, so they are conda-forge's, or else Debian 13's headers and PyPI's library.
# If it fails, the options leave out what needs them.
fetch_onnxruntime() {
  local prefix=$build/onnxruntime headers
  onnx_options=(-DBAGJIT_BUILD_ONNX=OFF)
  if [[ ! -e $prefix/.complete ]]; then
    step "Fetching ONNX Runtime"
    rm -rf "$prefix"
    if have micromamba; then
      micromamba create -qy -p "$prefix" --override-channels -c conda-forge \
        'onnxruntime-cpp[version=">=1.17",build=*cpu]' || return
    else
      unpack_onnxruntime "$prefix" || return
    fi
    touch "$prefix/.complete"
  fi
  headers=$(find "$prefix" -name onnxruntime_c_api.h -printf %h -quit)
  onnx_options=(-DBAGJIT_BUILD_ONNX=ON "-DONNXRUNTIME_INCLUDE_DIR=$headers"
    "-DONNXRUNTIME_LIBRARY=$prefix/lib/libonnxruntime.so")
}

unpack_onnxruntime() {
  local package=o/onnxruntime/libonnxruntime-dev_1.21.0+dfsg-1_amd64.deb mirror
  local hash=14f7d959d5deacbcf1504830d4189f91fc67382b399ed9ae9d3aa9c4050ced08
  local pip=({"$unpacked",}/usr/share/python-wheels/pip-*.whl)
  [[ -e ${pip[0]} ]] || pip=("${pip[-1]}")
  mirror=$(debian_mirror) && mkdir -p "$1/lib" &&
    /usr/lib/apt/apt-helper -qq -o APT::Sandbox::User="$(id -un)" download-file \
      "$mirror/pool/main/$package" "$1/headers.deb" "SHA256:$hash" &&
    dpkg -x "$1/headers.deb" "$1" &&
    python3 "${pip[0]}/pip" install -q --no-deps --no-compile -t "$1/wheel" 'onnxruntime>=1.21' &&
    mv "$1"/wheel/onnxruntime/capi/libonnxruntime.so.1.* "$1/lib/libonnxruntime.so.1" &&
    ln -s libonnxruntime.so.1 "$1/lib/libonnxruntime.so" && rm -r "$1/wheel"
}
