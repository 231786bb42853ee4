// Scoped handles over the register pools. Running out is an error, never a spill.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "kernel/fail.hpp"
#include "x86/emit/asmjit_compat.hpp"

namespace bagjit::codegen {

class Pool {
 public:
  explicit Pool(std::uint64_t available) : free_(available) {}

  std::uint32_t take() {
    if (free_ == 0) fail(ErrorCode::internal, "a kernel ran out of registers");
    const int id = std::countr_zero(free_);
    free_ &= free_ - 1;
    peak_ = std::max(peak_, ++used_);
    return id;
  }
  void give_back(std::uint32_t id) {
    free_ |= std::uint64_t{1} << id;
    --used_;
  }
  [[nodiscard]] int available() const { return std::popcount(free_); }
  [[nodiscard]] int peak() const { return peak_; }

 private:
  std::uint64_t free_;
  int used_ = 0;
  int peak_ = 0;
};

// A register that goes back to its pool at the end of the scope. One without a pool is borrowed,
// and must not be written.
template <class Register>
class Held : public Register {
 public:
  Held() = default;
  explicit Held(const Register& reg, Pool* pool = nullptr) : Register(reg), pool_(pool) {}
  Held(Held&& other) noexcept { *this = std::move(other); }
  Held& operator=(Held&& other) noexcept {
    release();
    Register::operator=(other);
    pool_ = std::exchange(other.pool_, nullptr);
    return *this;
  }
  ~Held() { release(); }

  [[nodiscard]] bool owned() const { return pool_ != nullptr; }
  void release() {
    if (owned()) std::exchange(pool_, nullptr)->give_back(this->id());
  }

 private:
  Pool* pool_ = nullptr;
};

using HeldGp = Held<Gp>;
using HeldVec = Held<Vec>;

// The narrowest view of a vector register that holds so many bytes.
inline Vec narrowed(const Vec& vec, int bytes) {
  if (bytes <= 16) return x86::xmm(vec.id());
  if (bytes <= 32) return x86::ymm(vec.id());
  return x86::zmm(vec.id());
}
inline Vec xmm(const Vec& vec) { return narrowed(vec, 16); }
inline Gp low32(const Gp& gp) { return x86::gpd(gp.id()); }

}  // namespace bagjit::codegen
