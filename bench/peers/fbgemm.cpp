#include "fbgemm.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace bench::peers::fbgemm {
namespace {

using bagjit::Format;
using std::int64_t;

// Two builds of FBGEMM with the same symbol names, so neither can simply be linked.
void* libtorch = nullptr;
void* wheel = nullptr;

void* open_library(const std::string& path) {
  if (path.empty()) return nullptr;
  // Deep binding keeps each on its own cpuinfo: on the system's it misreads the CPU.
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

template <class Function>
Function* find(void* library, const std::string& mangled) {
  void* const symbol = dlsym(library, ("_ZN6fbgemm" + mangled).c_str());
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(symbol);
}

// FBGEMM's 4- and 2-bit kernels ignore FBGEMM_ENABLE_INSTRUCTIONS and ask cpuinfo. Its flags lie
// differently in each version, so the one to clear is found by trial.
void hide_avx512(void* library) {
  const auto has_avx512 = find<bool()>(library, "22fbgemmHasAvx512SupportEv");
  if (!has_avx512()) return;
  auto* const flags = static_cast<char*>(dlsym(library, "cpuinfo_isa"));
  Dl_info place;
  void* symbol = nullptr;
  if (dladdr1(flags, &place, &symbol, RTLD_DL_SYMENT) != 0 && symbol != nullptr) {
    for (char& flag : std::span(flags, static_cast<const Elf64_Sym*>(symbol)->st_size)) {
      const char before = std::exchange(flag, 0);
      if (!has_avx512()) return;
      flag = before;
    }
  }
  throw std::runtime_error("FBGEMM cannot be limited to AVX2 here");
}

void require_isa(void* library, bagjit::Isa isa) {
  const int theirs = find<int()>(library, "20fbgemmInstructionSetEv")();  // 1 is AVX2
  if (isa == bagjit::Isa::avx2) hide_avx512(library);
  if (theirs == 0 || (theirs == 1) != (isa == bagjit::Isa::avx2)) {
    throw std::runtime_error(std::string("FBGEMM does not run ") + bagjit::name(isa) + " here");
  }
}

// A mangled template argument.
char type_code(Format format) {
  if (is_quantized(format)) return 'h';
  return format == Format::fp32 ? 'f' : 't';
}

}  // namespace

void load(bagjit::Isa isa) {
  if (isa == bagjit::Isa::avx2) setenv("FBGEMM_ENABLE_INSTRUCTIONS", "AVX2", 1);
  libtorch = open_library(PEERS_LIBTORCH);
  if (libtorch == nullptr) {
    throw std::runtime_error("FBGEMM is missing: configure with -DBAGJIT_PEERS_PYTHON=PYTHON");
  }
  require_isa(libtorch, isa);
  wheel = open_library(PEERS_FBGEMM_WHEEL);
  if (wheel != nullptr) require_isa(wheel, isa);
}

Forward forward(const Cell& cell, int prefetch, int64_t output_stride) {
  const bool scale_last = cell.format < Format::int8_tbe;
  const bool no_bag = cell.pooling == bagjit::Pooling::none;
  const bool bf16_out = cell.output == Format::bf16;
  const bool mean = false;
  const bool positional = false;
  const bool offsets = true;
  const int64_t dense = -1;
  if (is_quantized(cell.format) && code_bits(cell.format) < 8) {
    return find<Forward(int, int64_t, bool, bool, int, bool, bool, int64_t, int64_t, bool, bool,
                        bool, int)>(
        libtorch,
        "37GenerateEmbeddingSpMDMNBitWithStridesIiifLb0EEENS_29EmbeddingSpMDMKernelSignature"
        "IhT_T0_T1_E4TypeEilbbibbllbbbi")(code_bits(cell.format), cell.width, cell.weighted, mean,
                                          prefetch, positional, offsets, output_stride, dense,
                                          scale_last, bf16_out, no_bag, /*output_bit_rate=*/-1);
  }
  const std::string types{type_code(cell.format), 'i', 'i', type_code(cell.output)};
  return find<Forward(int64_t, bool, bool, int, bool, bool, int64_t, int64_t, bool, bool, bool,
                      bool)>(
      libtorch, "33GenerateEmbeddingSpMDMWithStridesI" + types +
                    "Lb0EEENS_29EmbeddingSpMDMKernelSignatureIT_T0_T1_T2_E4TypeElbbibbllbbbb")(
      cell.width, cell.weighted, mean, prefetch, positional, offsets, output_stride, dense,
      scale_last, no_bag, bf16_out, cell.format == Format::bf16);
}

Forward fp8_forward(int64_t width, bool autovec) {
  const std::string name = autovec ? "44GenerateEmbeddingSpMDMFP8WithStrides_autovec"
                                   : "36GenerateEmbeddingSpMDMFP8WithStrides";
  return find<Forward(int64_t, bool, bool, bool, int64_t, int64_t, int, int, bool)>(
      libtorch, name + "IiifEENS_29EmbeddingSpMDMKernelSignatureIhT_T0_T1_E4TypeElbbblliib")(
      width, /*mean=*/false, /*positional=*/false, /*offsets=*/true, width, width,
      /*exponent_bits=*/4, /*exponent_bias=*/7, /*bf16_out=*/false);
}

bool has_adagrad() { return wheel != nullptr; }

Adagrad rowwise_adagrad(Format format, int width, int prefetch, bool stochastic) {
  const std::string type = format == Format::fp32 ? "f" : "NS_7float16E";
  return find<Adagrad(int, int, bool, bool, int)>(
      wheel, "33GenerateRowWiseSparseAdaGradFusedIii" + type +
                 "EENS_34RowWiseSparseAdaGradFusedSignatureIT_T0_T1_E4TypeEiibbi")(
      width, prefetch, /*use_offsets=*/true, stochastic, /*grad_stride=*/-1);
}

void quantize(const bagjit::Matrix& input, const bagjit::MutableMatrix& output) {
  const auto width = static_cast<int>(input.width);
  if (output.format == Format::int8) {
    return find<void(const void*, std::size_t, int, void*, const void*)>(
        libtorch, "45FloatOrHalfToFused8BitRowwiseQuantizedSBFloatIfEEvPKT_miPhS3_")(
        input.data, input.rows, width, output.data, /*rowwise_min_max=*/nullptr);
  }
  find<void(int, const void*, std::size_t, int, void*, const void*)>(
      libtorch, "44FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfIfEEviPKT_miPhS3_")(
      code_bits(output.format), input.data, input.rows, width, output.data, nullptr);
}

}  // namespace bench::peers::fbgemm
