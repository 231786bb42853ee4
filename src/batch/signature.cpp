#include "batch/signature.hpp"

namespace bagjit {

void refuse::signature_type(Name name, IndexType given, const char* field, IndexType wanted) {
  fail(ErrorCode::invalid_argument, "%s.type = int%d: must be int%d, the signature's %s",
       name.text().data(), 8 << size_shift(integer(given)), 8 << size_shift(integer(wanted)),
       field);
}

void refuse::signature_weights(Name name, const Vector& given, const Signature& signature) {
  if (!signature.sample_weights) {
    fail(ErrorCode::invalid_argument, "%s: must not be given, since the signature has none",
         name.text().data());
  }
  if (given.data == nullptr) {
    fail(ErrorCode::invalid_argument, "%s: must be given, since the signature has them",
         name.text().data());
  }
  fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s, the signature's",
       name.text().data(), bagjit::name(given.format), bagjit::name(*signature.sample_weights));
}

}  // namespace bagjit
