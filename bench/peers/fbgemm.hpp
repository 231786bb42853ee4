// FBGEMM's own kernels, called with nothing in between.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "bagjit/execution.hpp"
#include "cells.hpp"

namespace bench::peers::fbgemm {

inline constexpr int default_prefetch = 16;
inline constexpr std::array prefetch_distances{0, 8, 16, 32, 64, 128};  // those that are tried

// Loads the libraries, limited to `isa`, and throws unless FBGEMM then runs that instruction set.
void load(bagjit::Isa isa);

using Forward = std::function<bool(
    std::int64_t bags, std::int64_t lookups, std::int64_t rows, const void* table,
    const std::int32_t* indices, const std::int32_t* offsets, const float* weights, void* output)>;
// `output_stride` counts values, and -1 is dense.
Forward forward(const Cell& cell, int prefetch, std::int64_t output_stride = -1);

// Its FP8 lookup, which has no generated code: the plain one, or the one that its compiler
// vectorized.
Forward fp8_forward(std::int64_t width, bool autovec);

// Backward fused with rowwise Adagrad. It updates a row once for each lookup, and subtracts only
// if `lr` is negative.
using Adagrad = std::function<bool(
    std::int64_t bags, std::int64_t lookups, std::int64_t rows, void* table, const float* gradient,
    float* state, const std::int32_t* indices, const std::int32_t* offsets, float eps, float lr)>;
bool has_adagrad();  // only the fbgemm-gpu-cpu package has it
Adagrad rowwise_adagrad(bagjit::Format format, int width, int prefetch, bool stochastic);

// What PyTorch's embedding_bag_*_prepack operators call, from fp32.
void quantize(const bagjit::Matrix& input, const bagjit::MutableMatrix& output);

}  // namespace bench::peers::fbgemm
