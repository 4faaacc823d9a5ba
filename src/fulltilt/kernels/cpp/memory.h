// The arrays that a kernel is given, and those that it borrows.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "vectors.h"

struct Matrix {
  float* at;
  Size rows, columns, step;

  Matrix(float* at, Size rows, Size columns, Size step = 0)
      : at(at), rows(rows), columns(columns), step(step ? step : columns) {}
  float* row(Size index) const { return at + index * step; }
  Size size() const { return rows * columns; }
  Matrix rows_from(Size first, Size most) const {
    return {row(first), std::min(most, rows - first), columns, step};
  }
  Matrix columns_from(Size first, Size most) const {
    return {at + first, rows, std::min(most, columns - first), step};
  }
};

// The Python side has checked every shape. An array's last axis is its columns.
struct Call {
  const std::int64_t* settings;
  std::vector<Matrix> inputs, outputs;
};

// Memory that is lent until the end of a scope. A thread keeps it, and lends it again in the same
// order, so the same work finds it in the cache.
class Scratch {
 public:
  Scratch() : shelf_(shelf()), first_(shelf_.lent) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { shelf_.lent = first_; }

  // A whole vector may be written at any place in it.
  float* take(Size count) {
    if (shelf_.lent == shelf_.blocks.size()) shelf_.blocks.emplace_back();
    Block& block = shelf_.blocks[shelf_.lent++];
#ifdef __SANITIZE_ADDRESS__
    // A block that is left over from larger work would hide an overrun.
    block.size = 0;
#endif
    if (const Size size = rounded_up(count + LANES, 16); block.size < size) {
      block.at.reset(static_cast<float*>(std::aligned_alloc(64, 4 * size)));
      block.size = block.at ? size : 0;
      if (!block.at) throw std::bad_alloc();
    }
    return block.at.get();
  }

  Matrix take(Size rows, Size columns) { return {take(rows * columns), rows, columns}; }

 private:
  struct Block {
    std::unique_ptr<float, void (*)(void*)> at{nullptr, std::free};
    Size size = 0;
  };
  struct Shelf {
    std::vector<Block> blocks;
    std::size_t lent = 0;
  };

  static Shelf& shelf() {
    static thread_local Shelf shelf;
    return shelf;
  }

  Shelf& shelf_;
  const std::size_t first_;
};

inline void add_to(float* sum, const float* term, Size length) {
  each_vector(length, [&](Size i, Size n) { store(sum + i, load(sum + i, n) + load(term + i, n), n); });
}
