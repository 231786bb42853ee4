#include "model/extras.hpp"

#include <algorithm>

#include "model/finite.hpp"
#include "model/hashes.hpp"
#include "model/tensors.hpp"

namespace bagjit {
namespace {

std::string tensor_of(const files::StoredFeature& feature) {
  return feature.name + ".position_weights";
}

Extra extra_for(std::string tensor, const char* dtype, const files::Blob& blob) {
  const auto size = blob.bytes / static_cast<std::int64_t>(safetensors::element_bytes(dtype));
  return {{std::move(tensor), dtype, {size}, static_cast<std::size_t>(blob.bytes)}, blob};
}

}  // namespace

std::vector<Extra> extras_of(const files::Description& description) {
  std::vector<Extra> all;
  for (const files::StoredFeature& feature : description.features) {
    if (feature.position_weights)
      all.push_back(extra_for(tensor_of(feature), "F32", *feature.position_weights));
  }
  for (const files::StoredAttachment& attachment : description.attachments)
    all.push_back(extra_for(attachment.tensor(), "U8", attachment.blob));
  return all;
}

std::vector<std::string_view> extras_of(const Model& model) {
  std::vector<std::string_view> all;
  for (const ModelFeature& named : model.features) {
    const std::span<const float> weights = named.feature.position_weights;
    if (!weights.empty()) all.push_back(bytes_in(weights));
  }
  for (const auto& [name, bytes] : model.attachments) all.push_back(bytes);
  return all;
}

std::vector<std::size_t> changed_extras(const files::Description& base,
                                        const files::Description& next) {
  std::map<std::string, files::Blob> earlier;
  for (const Extra& extra : extras_of(base)) earlier[extra.entry.name] = extra.blob;
  std::vector<std::size_t> changed;
  for (std::size_t i = 0; const Extra& extra : extras_of(next)) {
    const auto found = earlier.find(extra.entry.name);
    if (found == earlier.end() || found->second != extra.blob) changed.push_back(i);
    ++i;
  }
  return changed;
}

files::Blob blob_of(std::string_view bytes) {
  return {std::ssize(bytes), hash_bytes(0, bytes.data(), std::ssize(bytes))};
}

void require_finite_positions(const ModelFeature& named) {
  const std::span<const float> weights = named.feature.position_weights;
  if (const auto position =
          first_not_finite(Format::fp32, 1, weights.data(), std::ssize(weights))) {
    throw Error(ErrorCode::unrepresentable, "feature " + safetensors::quoted(named.name) +
                                                ", position weight " + std::to_string(*position) +
                                                ": it is a NaN or an infinity");
  }
}

HeldExtras::HeldExtras(const files::Description& description, safetensors::Contents& file,
                       const HeldExtras& earlier) {
  for (const auto& [entry, blob] : extras_of(description)) {
    const auto kept = earlier.by_tensor_.find(entry.name);
    if (kept != earlier.by_tensor_.end() && kept->second.blob == blob) {
      by_tensor_.insert(*kept);
      continue;
    }
    const void* const stored = take_tensor(file, entry);
    const std::shared_ptr<void> copy = safetensors::zeroed_memory(entry.bytes);
    safetensors::move_bytes(copy.get(), stored, entry.bytes);
    if (blob_of({static_cast<const char*>(copy.get()), entry.bytes}) != blob) {
      throw files::FormatError("tensor " + safetensors::quoted(entry.name) +
                               ": its bytes do not match their hash: the file is damaged");
    }
    by_tensor_[entry.name] = {blob, copy};
  }
}

void HeldExtras::share_with(const HeldExtras& earlier) {
  for (const auto& [tensor, held] : earlier.by_tensor_) {
    const auto own = by_tensor_.find(tensor);
    if (own != by_tensor_.end() && own->second.blob == held.blob) own->second = held;
  }
}

std::vector<ModelFeature> HeldExtras::features(const files::Description& description) const {
  std::vector<ModelFeature> all;
  for (const files::StoredFeature& stored : description.features) {
    ModelFeature& named = all.emplace_back(
        ModelFeature{stored.name, stored.feature, stored.include_last_offset, stored.sequence});
    if (!stored.position_weights) continue;
    const auto& [blob, bytes] = by_tensor_.at(tensor_of(stored));
    named.feature.position_weights = {static_cast<const float*>(bytes.get()),
                                      blob.bytes / sizeof(float)};
  }
  return all;
}

Attachments HeldExtras::attachments(const files::Description& description) const {
  Attachments all;
  for (const files::StoredAttachment& stored : description.attachments) {
    const auto& [blob, bytes] = by_tensor_.at(stored.tensor());
    all[stored.name] = std::string_view(static_cast<const char*>(bytes.get()), blob.bytes);
  }
  return all;
}

}  // namespace bagjit
