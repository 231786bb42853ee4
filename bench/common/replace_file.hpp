// Writing a file so that a failure leaves the earlier one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bench {

// Writes the pieces beside `path`, then renames them over it. A symbolic link is followed, and the
// earlier file's permissions stay. A pipe or a device is written directly. Throws
// std::system_error.
void replace_file(const std::string& path, const std::vector<std::string_view>& pieces);

}  // namespace bench
