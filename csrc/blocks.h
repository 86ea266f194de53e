// Dense blocks of queries by keys for the PyTorch backend, in buckets of about one shape.
#pragma once

#include "links.h"

namespace lattice {

constexpr i32 kWholeSegment = 512;  // a longer segment is cut, which keeps memory linear
constexpr i32 kQueriesAtOnce = 256;
constexpr i64 kBucketCost = 12000;  // the calls for one more bucket cost about this many pairs

// These two records are read by kernels/lattice_attn/blocks.py.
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
  std::vector<Block> blocks;
  std::vector<Bucket> buckets;
  i32 radius = 0;
};

class Blocker {
 public:
  explicit Blocker(const Lattice& lattice) : lattice_(lattice) {}

  Blocking run(const std::vector<Crossing>& crossings) {
    for (size_t index = 0; index < crossings.size(); ++index) {
      const Segment& segment = lattice_.segments[index];
      add(segment.all, segment.all, {segment.low, segment.high}, false);
      if (const Range keys = crossings[index].partners; keys.size) {
        add(crossings[index].own(segment), keys, extent_of(keys), true);
      }
    }
    std::vector<i32> order(pieces_.size()), scratch;
    for (size_t i = 0; i < order.size(); ++i) order[i] = i32(i);
    const auto sort = [&](auto key) {
      sort_by(order.data(), order.data() + order.size(),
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
  struct Extent {
    i32 low, high;
  };

  Extent extent_of(Range range) const {
    Extent extent{INT32_MAX, INT32_MIN};
    for (i32 i = range.start; i < range.stop(); ++i) {
      const Span& span = lattice_.spans[lattice_.members[i]];
      extent = {std::min(extent.low, span.head), std::max(extent.high, span.tail)};
    }
    return extent;
  }

  void add(Range queries, Range keys, Extent of_keys, bool crossing) {
    const i32 most = keys.size > kWholeSegment ? kQueriesAtOnce : kWholeSegment;
    const auto class_at = [&](i32 i) { return lattice_.class_of(lattice_.members[i]); };
    for (i32 start = queries.start, stop; start < queries.stop(); start = stop) {
      stop = std::min(queries.stop(), start + most);
      for (i32 i = start; lattice_.fourpos && i < stop; ++i) {
        if (class_at(i) != class_at(start)) stop = i;
      }
      const Range part{start, stop - start};
      const Extent own = !crossing && part.size == keys.size ? of_keys : extent_of(part);
      const i32 lowest = own.low - of_keys.high, highest = own.high - of_keys.low;
      out_.radius = std::max({out_.radius, -lowest, highest});
      pieces_.push_back(
          {{part, keys}, {0, 0, part.size, keys.size, lowest, highest, class_at(start), crossing}});
    }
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
      const bool is_part = !last.crossing && last.keys > kWholeSegment;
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
