// What a file holds besides its tables: attachments and position weights. A delta has only those
// that differ from its base's.
#pragma once

#include <memory>

#include "files/description.hpp"
#include "files/mapped_file.hpp"

namespace bagjit {

struct Extra {
  safetensors::Entry entry;
  files::Blob blob;
};

// The position weights of each feature that has them, and then the attachments.
std::vector<Extra> extras_of(const files::Description& description);
// Their bytes, in that order.
std::vector<std::string_view> extras_of(const Model& model);
// Those of `next` that `base` lacks, as positions in its list.
std::vector<std::size_t> changed_extras(const files::Description& base,
                                        const files::Description& next);

files::Blob blob_of(std::string_view bytes);
void require_finite_positions(const ModelFeature& named);

// A version's extras in memory. Copies share the bytes, which never change.
class HeldExtras {
 public:
  HeldExtras() = default;
  // Takes them from the file and checks their hashes, but for those that `earlier` has.
  HeldExtras(const files::Description& description, safetensors::Contents& file,
             const HeldExtras& earlier);

  // Takes the very bytes of those that `earlier` has too, since its objects may refer to them.
  void share_with(const HeldExtras& earlier);

  // Both refer to the bytes.
  [[nodiscard]] std::vector<ModelFeature> features(const files::Description& description) const;
  [[nodiscard]] Attachments attachments(const files::Description& description) const;

 private:
  struct Held {
    files::Blob blob;
    std::shared_ptr<const void> bytes;
  };

  std::map<std::string, Held> by_tensor_;
};

}  // namespace bagjit
