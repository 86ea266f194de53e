// Tiles for the Triton kernels. A tile has up to 64 tokens over up to 63 positions, so that the
// distances between two tiles lie in 128 consecutive rows of the table.
#pragma once

#include "segments.h"

namespace lattice {

constexpr i32 kTile = 64;
constexpr i32 kTilePositions = kTile - 1;

// These two records are read by kernels/lattice_attn/fused/tiles.py.
struct Tile {
  i32 first_partner;  // counted from this tile
  i32 partners;
  i32 low, high;  // lowest head and highest tail, counted from each segment's start
  i32 reach;      // half the widest span
  i32 width_class;
};

struct Slot {
  i32 token = -1;
  i32 packed = 0;  // a byte each: head - low, tail - low, segment (from 1), has links
};

constexpr i32 kHasLinks = 1 << 24;

struct Tiling {
  std::vector<Tile> tiles;
  std::vector<Slot> slots;  // kTile for each tile
  std::vector<i32> slot_of;
  i32 split = 0;  // tiles before this one have several partners; the rest have themselves or none
};

class Tiler {
 public:
  explicit Tiler(const Lattice& lattice) : lattice_(lattice) {}

  Tiling run() {
    const size_t tokens = lattice_.spans.size();
    out_.slot_of.resize(tokens);
    out_.slots.reserve(tokens + tokens / 2 + kTile);
    // Longest first, so that no long turn starts when the rest of the GPU is done.
    std::vector<Group> groups = pack();
    std::stable_sort(groups.begin(), groups.end(),
                     [](const Group& a, const Group& b) { return a.load > b.load; });
    std::vector<const Group*> single;
    for (const Group& group : groups) {
      const bool one_tile = group.load <= kTile && !lattice_.fourpos;
      if (one_tile || !add_group(group, 2)) single.push_back(&group);
    }
    out_.split = i32(out_.tiles.size());
    for (const Group* group : single) add_group(*group, 1);
    add_unattended();
    return std::move(out_);
  }

 private:
  struct Group {  // segments whose tiles are all partners of each other
    i32 first;    // the rest follow through next_
    i32 load;
  };
  struct Entry {
    i32 token, head, tail, segment, width_class;
  };

  bool is_wide(const Span& span) const { return !lattice_.fourpos && span.width() > kTilePositions; }

  // The tokens that a segment adds to its fullest tile, or more than kTile if it needs several.
  i32 load_of(const Segment& segment) const {
    if (segment.high - segment.low >= kTilePositions) return kTile + segment.all.size;
    if (!lattice_.fourpos) return segment.all.size;
    i32 most = 0, run = 0, previous = -1;
    for (i32 i = segment.all.start; i < segment.all.stop(); ++i) {
      const i32 width_class = lattice_.class_of(lattice_.members[i]);
      run = width_class == previous ? run + 1 : 1;
      most = std::max(most, run);
      previous = width_class;
    }
    return most;
  }

  // Best fit, largest first: short turns from anywhere in the batch fill a tile together.
  std::vector<Group> pack() {
    std::vector<Group> groups;
    std::array<std::vector<i32>, kTile + 1> segments_by_load, groups_by_room;
    next_.assign(lattice_.segments.size(), -1);
    for (i32 index = 0; index < i32(next_.size()); ++index) {
      const i32 load = load_of(lattice_.segments[index]);
      if (load > kTile) {
        groups.push_back({index, load});
      } else {
        segments_by_load[load].push_back(index);
      }
    }
    for (i32 load = kTile; load > 0; --load) {
      for (i32 index : segments_by_load[load]) {
        i32 room = load;
        while (room < kTile && groups_by_room[room].empty()) ++room;
        if (room == kTile) {
          groups_by_room[kTile].push_back(i32(groups.size()));
          groups.push_back({-1, 0});
        }
        const i32 chosen = groups_by_room[room].back();
        groups_by_room[room].pop_back();
        groups_by_room[room - load].push_back(chosen);
        next_[index] = groups[chosen].first;
        groups[chosen] = {index, groups[chosen].load + load};
      }
    }
    return groups;
  }

  // Adds the group's tiles, unless there are fewer than `fewest`.
  bool add_group(const Group& group, i32 fewest) {
    entries_.clear();
    for (i32 index = group.first, number = 1; index >= 0; index = next_[index], ++number) {
      const Segment& segment = lattice_.segments[index];
      for (i32 i = segment.all.start; i < segment.all.stop(); ++i) {
        const i32 token = lattice_.members[i];
        const Span& span = lattice_.spans[token];
        const i32 tail = lattice_.fourpos ? span.head : span.tail;  // FourPos measures heads
        if (is_wide(span)) continue;
        entries_.push_back(
            {token, span.head - segment.low, tail - segment.low, number, lattice_.class_of(token)});
      }
    }
    if (lattice_.fourpos && next_[group.first] >= 0) {  // one segment alone is sorted already
      std::stable_sort(entries_.begin(), entries_.end(),
                       [](const Entry& a, const Entry& b) { return a.width_class < b.width_class; });
    }
    const i32 first = i32(out_.tiles.size());
    for (size_t start = 0; start < entries_.size();) start = add_tile(start);
    const i32 count = i32(out_.tiles.size()) - first;
    for (i32 i = 0; i < count; ++i) {
      out_.tiles[first + i].first_partner = -i;
      out_.tiles[first + i].partners = count;
    }
    if (count >= fewest) return true;
    out_.tiles.resize(first);
    out_.slots.resize(size_t(first) * kTile);
    return false;
  }

  // Takes as many entries from `start` on as fit, and returns the first that does not.
  size_t add_tile(size_t start) {
    const Entry& first = entries_[start];
    Tile tile{0, 0, first.head, first.tail, 0, first.width_class};
    size_t stop = start;
    for (; stop < std::min(entries_.size(), start + kTile); ++stop) {
      const Entry& entry = entries_[stop];
      const i32 low = std::min(tile.low, entry.head), high = std::max(tile.high, entry.tail);
      if (high - low >= kTilePositions || entry.width_class != tile.width_class) break;
      tile.low = low;
      tile.high = high;
      tile.reach = std::max(tile.reach, (entry.tail - entry.head) / 2);
    }
    size_t slot = open(tile);
    for (size_t i = start; i < stop; ++i) {
      const Entry& entry = entries_[i];
      place(slot++, entry.token,
            (entry.head - tile.low) | (entry.tail - tile.low) << 8 | entry.segment << 16);
    }
    return stop;
  }

  // Padding and wide spans go in tiles without partners, where the kernels write zeros.
  void add_unattended() {
    std::vector<i32> tokens = lattice_.padding;
    for (const Segment& segment : lattice_.segments) {
      const auto first = lattice_.members.begin() + segment.wide.start;
      tokens.insert(tokens.end(), first, first + segment.wide.size);
    }
    for (size_t i = 0, slot = 0; i < tokens.size(); ++i) {
      if (i % kTile == 0) slot = open(Tile{});
      place(slot++, tokens[i], 0);
    }
  }

  size_t open(const Tile& tile) {
    out_.tiles.push_back(tile);
    out_.slots.resize(out_.slots.size() + kTile);
    if (out_.slots.size() > INT32_MAX) throw std::invalid_argument("head has too many tokens");
    return out_.slots.size() - kTile;
  }

  void place(size_t slot, i32 token, i32 packed) {
    out_.slots[slot] = {token, packed};
    out_.slot_of[token] = i32(slot);
  }

  const Lattice& lattice_;
  Tiling out_;
  std::vector<i32> next_;
  std::vector<Entry> entries_;
};

}  // namespace lattice
