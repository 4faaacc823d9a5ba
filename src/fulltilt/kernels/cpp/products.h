// Matrix products, a tile of registers at a time.
//
// Operands are made of 32-bit words. A word is one float or, if the product is `reduced`, two
// bfloat16 values that are neighbours on the axis that is summed over. Sums are always floats.
#pragma once

#include <array>

#include "memory.h"

// A tile is two vectors wide, and as tall as leaves registers for its operands.
constexpr Size kWidth = 2 * LANES, kHeight = LANES == 16 ? 8 : 6;

constexpr Size words_in(Size terms, bool reduced) { return reduced ? (terms + 1) / 2 : terms; }

// The left operand, whose words are read one at a time.
struct Left {
  const float* at;
  Size rows, row_step, word_step;

  Left rows_from(Size first, Size most) const {
    return {at + first * row_step, std::min(most, rows - first), row_step, word_step};
  }
};

// The right operand, in panels of a tile's width. Packed ones are each read from start to end.
struct Panels {
  float* at;
  Size depth, columns, line_step, step;
  bool reduced = false, packed = false;

  // The spare line keeps the panels from competing for the same sets of the cache.
  Panels(Scratch& scratch, Size terms, Size columns, bool reduced)
      : depth(words_in(terms, reduced)),
        columns(columns),
        line_step(kWidth),
        step((depth + 1) * kWidth),
        reduced(reduced),
        packed(true) {
    at = scratch.take(divided_up(columns, kWidth) * step);
  }
  // Floats where they lie. Unless they are only `transposed`, their rows must be whole vectors.
  explicit Panels(Matrix x)
      : at(x.at), depth(x.rows), columns(x.columns), line_step(x.step), step(kWidth) {}

  float* find(Size word, Size column) const {
    return at + column / kWidth * step + word * line_step + column % kWidth;
  }
  // Up to a panel of columns, from one that starts it, as the rows of a left operand.
  Left transposed(Size first) const {
    return {find(0, first), std::min(kWidth, columns - first), 1, line_step};
  }
};

INLINE Floats words_along(const float* from, Size count, bool reduced) {
  const Floats first = load(from, count);
  return reduced ? pair_neighbours(first, load(from + LANES, count - LANES)) : first;
}

inline Left left_of(Matrix x, bool reduced, Scratch& scratch) {
  if (!reduced) return {x.at, x.rows, x.step, 1};
  const Matrix words = scratch.take(x.rows, rounded_up(words_in(x.columns, true), LANES));
  for (Size row = 0; row < x.rows; ++row)
    for (Size i = 0; i < x.columns; i += 2 * LANES)
      store(words.row(row) + i / 2, words_along(x.row(row) + i, x.columns - i, true));
  return {words.at, x.rows, words.step, 1};
}

// One word of every panel. `words(start, count)` gives a vector of them.
template <class Read>
INLINE void pack_line(float* line, const Panels& to, Read words) {
  const Size step = to.step, columns = to.columns;
  Size i = 0;
  for (; i + kWidth <= columns; i += kWidth, line += step) {
    store(line, words(i, Size{LANES}));
    store(line + LANES, words(i + LANES, Size{LANES}));
  }
  for (; i < columns; i += LANES, line += LANES) store(line, words(i, columns - i));
}

// The rows of `x` are the terms, from an even `first` one on.
inline void pack(const Matrix x, const Panels to, Size first = 0) {
  float* line = to.find(words_in(first, to.reduced), 0);
  for (Size row = 0; row < x.rows; row += 1 + to.reduced, line += kWidth) {
    const float *low = x.row(row), *high = low + x.step;
    if (!to.reduced) {
      pack_line(line, to, [=](Size i, Size n) { return load(low + i, n); });
    } else {
      pack_line(line, to, [=, paired = row + 1 < x.rows](Size i, Size n) {
        return pair_lanes(load(low + i, n), paired ? load(high + i, n) : Floats{});
      });
    }
  }
}

// The rows of `x` are the columns, from a `first` one on that starts a vector.
inline void pack_transposed(const Matrix x, const Panels to, Size first = 0) {
  for (Size top = 0; top < x.rows; top += LANES) {
    const Size rows = std::min<Size>(LANES, x.rows - top);
    for (Size word = 0; word < to.depth; word += LANES) {
      const Size term = word << to.reduced, lines = std::min<Size>(LANES, to.depth - word);
      Floats square[LANES];
#pragma GCC unroll 16
      for (Size i = 0; i < LANES; ++i)
        square[i] =
            i < rows ? words_along(x.row(top + i) + term, x.columns - term, to.reduced) : Floats{};
      transpose(square);
      float* line = to.find(word, first + top);
#pragma GCC unroll 16
      for (Size i = 0; i < LANES; ++i)
        if (i < lines) store(line + i * kWidth, square[i]);
    }
  }
}

using Tile = Floats[kHeight][2];

template <bool Reduced, int Vectors, int Rows>
void sum_tile(const Left& left, const float* panel, Size depth, Size line_step, Tile& tile) {
  Floats sums[Rows][Vectors] = {};
  const Size row_step = left.row_step, word_step = left.word_step;
#pragma GCC unroll 2
  for (int pass = 0; pass < (Reduced ? kPasses : 1); ++pass) {
    const auto taken = [pass](Floats x) { return Reduced ? share(x, pass) : x; };
    const float *words = left.at, *line = panel, *end = panel + depth * line_step;
    for (; line != end; line += line_step, words += word_step) {
      Floats right[Vectors];
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) right[v] = taken(load(line + v * LANES));
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Floats word = taken(splat(words[row * row_step]));
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v)
          sums[row][v] =
              Reduced ? add_shares(sums[row][v], word, right[v]) : sums[row][v] + word * right[v];
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) tile[row][v] = sums[row][v];
}

template <std::size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  return std::array{&sum_tile<bool(I & 1), 1 + (I >> 1 & 1), 1 + (I >> 2)>...};
}
constexpr auto kTiles = tile_table(std::make_index_sequence<4 * kHeight>{});

// Hands each vector of the product to `finish(row, column, sums, count)`.
template <class Finish>
void multiply(const Left left, const Panels right, Finish finish) {
  const Size tiles = divided_up(left.rows, kHeight);
  const Size fewest = left.rows / tiles, taller = left.rows % tiles;
  for (Size column = 0; column < right.columns; column += kWidth) {
    const Size count = right.columns - column, kind = right.reduced + 2 * (count > LANES);
    for (Size index = 0, top = 0; index < tiles; ++index) {
      const Size rows = fewest + (index < taller);
      Tile tile;
      kTiles[kind + 4 * (rows - 1)](left.rows_from(top, rows), right.find(0, column), right.depth,
                                    right.line_step, tile);
      if (count >= kWidth) {
        for (Size row = 0; row < rows; ++row) {
          finish(top + row, column, tile[row][0], Size{LANES});
          finish(top + row, column + LANES, tile[row][1], Size{LANES});
        }
      } else {
        for (Size v = 0; v * LANES < count; ++v)
          for (Size row = 0; row < rows; ++row)
            finish(top + row, column + v * LANES, tile[row][v], count - v * LANES);
      }
      top += rows;
    }
  }
}

// Lane i is the product of row i of `x` with `vector`. For a few outputs, a tile would be mostly empty.
INLINE Floats dot_products(const Matrix x, const float* vector) {
  Floats sums[LANES] = {};
  each_vector(x.columns, [&](Size start, Size count) {
    const Floats factor = load(vector + start, count);
#pragma GCC unroll 16
    for (Size i = 0; i < LANES; ++i)
      if (i < x.rows) sums[i] += factor * load(x.row(i) + start, count);
  });
  transpose(sums);
#pragma GCC unroll 4
  for (Size half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
    for (Size i = 0; i < half; ++i) sums[i] += sums[i + half];
  return sums[0];
}

// Writes the product to `result`, or adds it to what is there.
inline void multiply_into(const Matrix result, const Left left, const Panels right, bool adds) {
  multiply(left, right, [result, adds](Size row, Size column, Floats sums, Size count) {
    float* at = result.row(row) + column;
    store(at, adds ? load(at, count) + sums : sums, count);
  });
}
