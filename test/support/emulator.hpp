// What the tests must forgive an emulated processor, and never a real one.
#pragma once

namespace bagjit::test {

// Whether vcvtps2ph rounds ties away from zero, as in Bochs 2.7. The first call says so.
bool host_misrounds_fp16_ties();

}  // namespace bagjit::test
