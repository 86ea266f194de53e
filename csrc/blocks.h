// Dense blocks of queries by keys for the PyTorch backend, in buckets of about one shape.
#pragma once

#include "links.h"

namespace lattice {

constexpr i32 kWholeSegment = 512;  // a longer segment is cut, which keeps memory linear
constexpr i32 kQueriesAtOnce = 256;
constexpr i32 kNarrowedQueries = 64;  // at once under a window or a causal mask, which hide much
constexpr i64 kBucketCost = 12000;    // the calls for one more bucket cost about this many pairs

// These two records are read by kernels/lattice_attn/backends/blocked/geometry.py.
struct Block {
  Range queries, keys;
};

struct Bucket {
  i32 start, stop;  // of its blocks
  i32 queries, keys;
  i32 lowest, highest;  // distances
  i32 width_class;      // of its queries
  i32 crossing;         // whether the keys lie in other turns
};

struct Blocking {
  Records<Block> blocks;
  Records<Bucket> buckets;
  Records<i32> members;  // the lattice's, and any further lists
};

class Blocker {
 public:
  explicit Blocker(const Lattice& lattice) : lattice_(lattice) {}

  Blocking run(const std::vector<Crossing>& crossings) {
    out_.members = lattice_.members;
    for (size_t index = 0; index < crossings.size(); ++index) {
      const Segment& segment = lattice_.segments[index];
      add(segment.all, segment.all, {segment.low, segment.high}, false);
      if (const Range keys = crossings[index].partners; keys.size) {
        add(crossings[index].own(segment), keys, extent_of(lattice_, keys), true);
      }
    }
    std::vector<i32> order(pieces_.size()), scratch;
    for (size_t i = 0; i < order.size(); ++i) order[i] = i32(i);
    const auto sort = [&](auto key) {
      sort_by(
          order.data(), order.data() + order.size(),
          [&](i32 i) { return i64{key(pieces_[i].shape)}; }, scratch);
    };
    sort([](const Bucket& b) { return kLimit - b.queries; });
    sort([](const Bucket& b) { return kLimit - b.keys; });
    sort([](const Bucket& b) { return i64{b.crossing} << 32 | b.width_class; });
    for (i32 i : order) put(pieces_[i]);
    return std::move(out_);
  }

 private:
  struct Piece {
    Block block;
    Bucket shape;
  };
  using Extent = std::pair<i32, i32>;  // lowest head, highest tail

  void add(Range queries, Range keys, Extent of_keys, bool crossing) {
    const bool narrows = lattice_.mask.is_narrowed() && !crossing && keys.size > kNarrowedQueries;
    const i32 most = narrows                     ? kNarrowedQueries
                     : keys.size > kWholeSegment ? kQueriesAtOnce
                                                 : kWholeSegment;
    if (narrows && lattice_.fourpos) keys = by_head(keys);
    const auto class_at = [&](i32 i) { return lattice_.class_of(lattice_.members[i]); };
    for (i32 start = queries.start, stop; start < queries.stop(); start = stop) {
      stop = std::min(queries.stop(), start + most);
      for (i32 i = start; lattice_.fourpos && i < stop; ++i) {
        if (class_at(i) != class_at(start)) stop = i;
      }
      const Range part{start, stop - start}, seen = narrows ? in_reach(part, keys) : keys;
      const Extent own = !crossing && part.size == keys.size ? of_keys : extent_of(lattice_, part);
      if (narrows) {
        const Bounds bounds = bounds_of(seen);
        of_keys = {i32(bounds.first_head), i32(bounds.last_tail)};
      }
      const i32 limit = lattice_.mask.farthest();
      const i32 lowest = std::clamp(own.first - of_keys.second, -limit, limit);
      const i32 highest = std::clamp(own.second - of_keys.first, -limit, limit);
      pieces_.push_back(
          {{part, seen}, {0, 0, part.size, seen.size, lowest, highest, class_at(start), crossing}});
    }
  }

  Bounds bounds_of(Range range) const {
    return lattice_.bounds_of(&out_.members[range.start], &out_.members[range.start] + range.size);
  }

  // A further list of these members, in the order of their heads alone.
  Range by_head(Range range) {
    auto& members = out_.members;
    const Range sorted{i32(members.size()), range.size};
    const auto first = lattice_.members.begin() + range.start;
    members.insert(members.end(), first, first + range.size);
    std::stable_sort(members.begin() + sorted.start, members.end(),
                     [&](i32 a, i32 b) { return lattice_.spans[a].head < lattice_.spans[b].head; });
    return sorted;
  }

  // The run of `keys`, which are in the order of their heads, that holds all that `queries` see.
  Range in_reach(Range queries, Range keys) const {
    const Bounds bounds = bounds_of(queries);
    const auto from = [&](i64 head) {
      const auto first = out_.members.begin() + keys.start;
      const auto is_before = [&](i32 token) { return lattice_.spans[token].head < head; };
      return i32(std::partition_point(first, first + keys.size, is_before) - out_.members.begin());
    };
    const i32 start = from(bounds.first_head - lattice_.mask.before);
    return {start, from(lattice_.mask.last_seen(bounds) + 1) - start};
  }

  // Joins the last bucket while that pads fewer pairs than a new bucket would cost.
  void put(const Piece& piece) {
    const Bucket& shape = piece.shape;
    const i32 index = i32(out_.blocks.size());
    const i64 pairs = i64{shape.queries} * shape.keys;
    out_.blocks.push_back(piece.block);
    if (!out_.buckets.empty()) {
      Bucket& last = out_.buckets.back();
      const i32 queries = std::max(last.queries, shape.queries);
      const i64 padded = i64{queries} * last.keys * (index + 1 - last.start) - pairs_ - pairs;
      const bool alike = last.crossing == shape.crossing && last.width_class == shape.width_class;
      // The parts of a long segment each keep their own window of distances.
      const bool is_part = !last.crossing && last.keys > kWholeSegment &&
                           (last.lowest != shape.lowest || last.highest != shape.highest);
      if (alike && padded <= kBucketCost && !is_part) {
        last.stop = index + 1;
        last.queries = queries;
        last.lowest = std::min(last.lowest, shape.lowest);
        last.highest = std::max(last.highest, shape.highest);
        pairs_ += pairs;
        return;
      }
    }
    out_.buckets.push_back(shape);
    out_.buckets.back().start = index;
    out_.buckets.back().stop = index + 1;
    pairs_ = pairs;
  }

  const Lattice& lattice_;
  std::vector<Piece> pieces_;
  Blocking out_;
  i64 pairs_ = 0;  // in the last bucket
};

}  // namespace lattice
