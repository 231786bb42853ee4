// Reads a MovieLens ratings.csv.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Users and films are numbered from 0, in the order in which they first appear.
struct Rating {
  std::int32_t user;
  std::int32_t film;
  float stars;
};

struct Ratings {
  std::vector<Rating> all;
  std::int32_t users = 0;
  std::int32_t films = 0;
};

// Needs a header that names userId, movieId and rating. Throws std::runtime_error with the cause.
Ratings read_ratings(const std::string& path);
