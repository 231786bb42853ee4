// The layer of model files: saving, opening, and serving them while they change. It joins the
// files to forward's plan.
//
// This header says which tensors a table has in a file.
#pragma once

#include "files/description.hpp"
#include "files/safetensors.hpp"

namespace bagjit {

template <class T>
std::string_view bytes_in(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// With `rows` rows: those that a model stores, and those that changed in a delta.
safetensors::Entry weight_entry(const files::TableForm& table, std::int64_t rows);
safetensors::Entry ids_entry(const files::TableForm& table, std::int64_t rows);
safetensors::Entry row_numbers_entry(const files::TableForm& table, std::int64_t rows);
safetensors::Entry row_map_entry(const files::TableForm& table);

// The tensor's bytes, which the file then no longer lists. Throws unless it is as expected.
const void* take_tensor(safetensors::Contents& file, const safetensors::Entry& expected);
void require_all_taken(const safetensors::Contents& file);

// Whether a delta can lead from one to the other, and if not, what differs.
std::optional<std::string> difference_in_form(const files::Description& from,
                                              const files::Description& to);

}  // namespace bagjit
