#!/usr/bin/env bash
# Builds and runs the compatibility programs outside the checkout, as a user of one package would.
#
#   check_package.sh static|shared|fetched
#
# $CC and $CXX build the library. Programs use an installed one with both GCC and Clang.
set -euo pipefail
kind=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() { echo "FAILED: $*" >&2; exit 1; }
symbols() { nm --dynamic --defined-only --demangle "$1" | cut -d' ' -f3-; }

copy_project() {
  cp -r "$root/test/package/$1" project
  cp "$root"/test/compat/v0_1_0.{c,cpp} project
}

check_fetched() {
  # The repository holds the files as they are now, committed or not.
  mkdir repository
  cp -r "$root"/{CMakeLists.txt,cmake,codegen,include,src,third_party} repository
  git -C repository init -qb main
  git -C repository add .
  git -C repository -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false \
    commit -qm bagjit
  copy_project fetched
  cmake -S project -B build "-DBAGJIT_URL=file://$work/repository" -DCMAKE_UNITY_BUILD=ON
  cmake --build build
  build/server
  build/c_server
}

install_library() {
  cmake -S "$root" -B library "-DBUILD_SHARED_LIBS=$1" -DCMAKE_INSTALL_LIBDIR=lib \
    -DBAGJIT_BUILD_{TESTS,BENCH,EXAMPLES}=OFF
  cmake --build library
  cmake --install library --prefix staging
  # The package depends on neither its build nor its first place.
  rm -r library
  mv staging prefix
  if grep -rE '#\s*include.*(asmjit|cpuinfo|omp\.h)' prefix/include; then
    fail "an installed header includes a dependency"
  fi
}

# check_program LANGUAGE COMPILER STANDARD SOURCE
check_program() {
  if ! command -v "$2" >/dev/null; then
    echo "SKIPPED: $2 is not installed"
    return
  fi
  echo "== $4 with $2"
  cmake -S project -B "build-$2" "-DLANGUAGE=$1" "-DCMAKE_$1_COMPILER=$2" "-DSOURCE=$4" \
    "-DCMAKE_PREFIX_PATH=$work/prefix"
  cmake --build "build-$2"
  "build-$2/server"

  "$2" "-std=$3" -pedantic -Wall -Wextra -Wno-missing-field-initializers -Werror "project/$4" \
    $(pkg-config --cflags --libs bagjit) -o server
  LD_LIBRARY_PATH=prefix/lib ./server
}

# A program's own OpenMP loops must stay whole, whichever compiler built the library.
check_own_openmp() {
  command -v "$1" >/dev/null || return 0
  echo "== own_openmp.c with $1"
  "$1" -fopenmp "$root/test/package/own_openmp.c" $(pkg-config --cflags --libs bagjit) -o own_openmp
  LD_LIBRARY_PATH=prefix/lib ./own_openmp || fail "linking bagjit broke the OpenMP of $1"
}

check_exports() {
  local library=prefix/lib/libbagjit.so symbol name
  diff <(symbols $library | grep '^bagjit_' | sort) \
    <(grep -ozP '\nBAGJIT_API [^(]*?\Kbagjit_\w+(?=\()' prefix/include/bagjit/bagjit.h |
      tr '\0' '\n' | sort) ||
    fail "the exported C functions are not those of bagjit.h"
  while read -r symbol; do
    name=$(grep -oP '^((typeinfo|typeinfo name|vtable) for )?bagjit::\K\w+' <<<"$symbol") &&
      grep -qE "BAGJIT_API (.* )?$name\b" prefix/include/bagjit/*.hpp ||
      fail "$symbol is exported, but is not public"
  done < <(symbols $library | grep -v '^bagjit_')
  grep -q NODELETE < <(readelf --dynamic $library) || fail "the library can be unloaded"
}

check_plugin() {
  "${CC:-cc}" -shared -fPIC project/v0_1_0.c $(pkg-config --cflags --libs bagjit) -Wl,-z,defs \
    -o plugin.so
  if symbols plugin.so | grep asmjit; then fail "a user's shared object exports asmjit"; fi
}

export PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig:${PKG_CONFIG_PATH:-}
case $kind in
  fetched) check_fetched; exit ;;
  static) install_library OFF; copy_project installed; check_plugin ;;
  shared) install_library ON; copy_project installed; check_exports ;;
  *) fail "unknown package $kind" ;;
esac
check_program C gcc c99 v0_1_0.c
check_program C clang c99 v0_1_0.c
check_program CXX g++ c++20 v0_1_0.cpp
check_program CXX clang++ c++20 v0_1_0.cpp
check_own_openmp gcc
check_own_openmp clang
