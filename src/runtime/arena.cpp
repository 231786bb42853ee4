#include "runtime/arena.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "kernel/layout.hpp"

namespace bagjit {

// The memory follows its header.
struct Workspace::Block {
  Block* next;
  std::size_t capacity;
  std::size_t used;

  void* take(std::size_t bytes) {
    const auto start = reinterpret_cast<std::uintptr_t>(this + 1);
    void* memory = reinterpret_cast<std::byte*>(this + 1) + (-start % cache_line) + used;
    used += bytes;
    return memory;
  }
  static Block* make(std::size_t capacity, Block* next) {
    return new (operator new(sizeof(Block) + cache_line + capacity)) Block{next, capacity, 0};
  }
};

Workspace::Workspace(Workspace&& other) noexcept { *this = std::move(other); }

Workspace& Workspace::operator=(Workspace&& other) noexcept {
  std::swap(blocks_, other.blocks_);
  return *this;
}

Workspace::~Workspace() {
  while (blocks_ != nullptr) operator delete(std::exchange(blocks_, blocks_->next));
}

std::size_t Workspace::bytes() const noexcept {
  std::size_t total = 0;
  for (const Block* block = blocks_; block != nullptr; block = block->next)
    total += block->capacity;
  return total;
}

// A call that outgrew the workspace leaves it as one block, with a little room for a larger batch.
void Arena::reset_workspace() noexcept {
  if (&workspace_ == &own_) return;
  if (workspace_.blocks_->next == nullptr) {
    workspace_.blocks_->used = 0;
    return;
  }
  workspace_ = Workspace();
  try {
    workspace_.blocks_ = Workspace::Block::make(taken_ + taken_ / 16, nullptr);
  } catch (const std::bad_alloc&) {
    return;  // the call itself is done, and the next one allocates
  }
}

void* Arena::from_workspace(std::size_t bytes) {
  constexpr std::size_t smallest_block = 16 << 10;
  Workspace::Block* block = workspace_.blocks_;
  if (block == nullptr || bytes > block->capacity - block->used) {
    block = workspace_.blocks_ = Workspace::Block::make(std::max(bytes, smallest_block), block);
  }
  taken_ += bytes;
  return block->take(bytes);
}

}  // namespace bagjit
