// What every part of the generator shares: the instructions, the registers and the constants.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernel/args.hpp"
#include "kernel/tuning.hpp"
#include "x86/emit/assembly.hpp"
#include "x86/emit/registers.hpp"

namespace bagjit::codegen {

// A vector that is the same for a whole call.
struct Constant {
  enum class Kind { splat, lanes, float_lanes, half_lanes, half_picks, argument };

  Kind kind = Kind::splat;
  // The bits of every lane, or one byte for each lane or half lane, or the argument's offset.
  std::array<std::uint32_t, 8> words{};

  bool operator==(const Constant&) const = default;
};

using LaneBytes = std::array<std::uint8_t, 32>;

struct ConstantUse {
  Constant constant;
  int uses = 0;
  bool hot = false;  // used in the loop over lookups
};

// A field of the kernel's argument, by its offset.
Mem argument(std::size_t offset, int bytes = 8);

class Emitter : public Assembly {
 public:
  // A rehearsal has more vector registers than any CPU, so that it can tell how many are missing.
  Emitter(Isa isa, int width, const Tuning& tuning, Mode mode);

  static int vector_registers(Isa isa) { return isa == Isa::avx512 ? 32 : 16; }
  static int lanes(Isa isa) { return isa == Isa::avx512 ? 16 : 8; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] bool avx512() const { return isa_ == Isa::avx512; }
  [[nodiscard]] int lanes() const { return lanes(isa_); }
  // On AVX-512, the lanes of a row's last, partial vector.
  static KReg tail_mask() { return x86::k1; }
  [[nodiscard]] int tail() const { return tail_; }

  HeldGp gp() { return HeldGp(x86::gpq(general_.take()), &general_); }
  HeldGp gp(const Operand& value);
  // Borrows the value's register, if it has one.
  HeldGp in_gp(const Operand& value) {
    return compat::is_memory(value) ? gp(value) : HeldGp(x86::gpq(value.id()));
  }
  HeldVec vec() { return HeldVec(narrowed(x86::xmm(vectors_.take()), lanes() * 4), &vectors_); }
  [[nodiscard]] int spare_gps() const { return general_.available(); }
  [[nodiscard]] int peak_vectors() const { return vectors_.peak(); }

  // Saves registers, sets the tail mask, and keeps `pinned` in registers for the whole kernel.
  void enter(std::span<const ConstantUse> pinned);
  // Returns with the status that rax holds.
  void leave();

  // A constant that is not pinned is built again at each use. Neither kind may be written.
  HeldVec splat(std::uint32_t bits) { return constant({Constant::Kind::splat, {bits}}); }
  HeldVec float_argument(std::size_t offset);
  // Lane l holds the integer l * step.
  HeldVec ramp(int step);
  // Lane l holds the float l % period.
  HeldVec float_ramp(int period);
  // Lane l holds the integer bytes[l]; or, on AVX-512, each 16-bit half lane does.
  HeldVec lane_bytes(const LaneBytes& bytes);
  HeldVec half_lane_bytes(const LaneBytes& bytes);
  // For vpshufb: lane l takes the bytes[l]-th 16 bits of its 128 as its high half, above zeros.
  HeldVec half_picks(const LaneBytes& bytes);
  // Sets every lane of `target` from a general register.
  void broadcast(const Vec& target, const Gp& value);

  void mark_hot(bool hot) { hot_ = hot; }
  // The constants that were used, the most deserving of a register first.
  [[nodiscard]] std::vector<ConstantUse> constants() const;

  void load_integer(const Gp& target, Integer type, const Gp& array, const Gp& position,
                    int ahead = 0);

 private:
  HeldVec constant(const Constant& wanted);
  HeldVec build(const Constant& wanted);

  Isa isa_;
  int tail_;
  const Tuning& tuning_;
  Pool general_;
  Pool vectors_;
  std::vector<std::pair<Constant, HeldVec>> pinned_;
  std::vector<ConstantUse> used_;
  bool hot_ = false;
};

}  // namespace bagjit::codegen
