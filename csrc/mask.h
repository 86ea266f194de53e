// The record `Mask` of kernels/lattice_attn/masks.py, which says what each field means.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lattice {

using i32 = std::int32_t;
using i64 = std::int64_t;

constexpr i64 kUnlimited = i64{1} << 30;

// Bounds on the heads and tails of some tokens.
struct Bounds {
  i64 first_head, last_head, first_tail, last_tail;
};

struct Mask {
  bool by_turn, from_roles, to_roles, ahead, causal;
  i64 before, after, max_distance;

  bool is_narrowed() const { return causal || before < kUnlimited || after < kUnlimited; }

  // The last head that any of these queries can see. A head never lies after its tail.
  i64 last_seen(const Bounds& queries) const {
    return std::min(queries.last_head + after, causal ? queries.last_tail : kUnlimited);
  }

  bool hides_all(const Bounds& queries, const Bounds& keys) const {
    return keys.first_head > last_seen(queries) || keys.last_head < queries.first_head - before ||
           (causal && keys.first_tail > queries.last_tail);
  }

  // No visible pair has a greater distance, since AbsMin is at most that between the heads.
  i32 farthest() const { return i32(std::min(max_distance, std::max(before, after))); }
};

}  // namespace lattice
