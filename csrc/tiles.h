// Tiles for the Triton kernels. A tile has up to 64 tokens over up to 63 positions, so that the
// distances between two tiles lie in 128 consecutive rows of the table.
#pragma once

#include <numeric>

#include "segments.h"

namespace lattice {

constexpr i32 kTile = 64;
constexpr i32 kTilePositions = kTile - 1;

// These two records are read by kernels/lattice_attn/backends/fused/tiles.py.
struct Tile {
  Range keys, queries;  // the tiles that it sees, and those that see it, counted from this one
  i32 low, high;        // lowest head and highest tail, counted from each segment's start
  i32 extent;           // the widest span's tail minus its head
  i32 width_class;
};

struct Slot {
  i32 token;   // -1 if it is empty
  i32 packed;  // a byte each: head - low, tail - low, segment (from 1), has links
};

constexpr i32 kHasLinks = 1 << 24;

struct Tiling {
  Records<Tile> tiles;
  Records<Slot> slots;  // kTile for each tile
  Records<i32> slot_of;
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
    const bool fourpos = lattice_.fourpos;
    const Span* spans = lattice_.spans.data();
    size_t tokens = 0;
    for (i32 index = group.first; index >= 0; index = next_[index]) {
      tokens += lattice_.segments[index].all.size;
    }
    entries_.resize(tokens);
    Entry* entry = entries_.data();
    for (i32 index = group.first, number = 1; index >= 0; index = next_[index], ++number) {
      const Segment segment = lattice_.segments[index];
      const i32* members = lattice_.members.data() + segment.all.start;
      for (i32 i = 0; i < segment.all.size; ++i) {
        const i32 token = members[i];
        const Span span = spans[token];
        const i32 tail = fourpos ? span.head : span.tail;  // FourPos measures heads
        if (segment.wide.size && span.width() > kTilePositions) continue;
        *entry++ = {token, span.head - segment.low, tail - segment.low, number,
                    fourpos ? lattice_.width_class[token] : 0};
      }
    }
    if (fourpos && next_[group.first] >= 0) {  // one segment alone is sorted already
      std::stable_sort(entries_.data(), entry, [](const Entry& a, const Entry& b) {
        return a.width_class < b.width_class;
      });
    }
    const i32 first = i32(out_.tiles.size());
    for (const Entry* next = entries_.data(); next < entry;) next = add_tile(next, entry);
    const i32 count = i32(out_.tiles.size()) - first;
    if (count < fewest) {
      out_.tiles.resize(first);
      out_.slots.resize(size_t(first) * kTile);
      return false;
    }
    for (i32 i = 0; i < count; ++i)
      out_.tiles[first + i].keys = out_.tiles[first + i].queries = {-i, count};
    if (lattice_.mask.is_narrowed() && count > 1 && next_[group.first] < 0) narrow(first, count);
    return true;
  }

  // Takes as many entries as fit, and returns the first that does not.
  const Entry* add_tile(const Entry* first, const Entry* end) {
    i32 low = first->head, high = first->tail, extent = 0;
    const Entry* stop = first;
    for (end = first + std::min<ptrdiff_t>(end - first, kTile); stop < end; ++stop) {
      const i32 new_low = std::min(low, stop->head), new_high = std::max(high, stop->tail);
      if (new_high - new_low >= kTilePositions || stop->width_class != first->width_class) break;
      low = new_low;
      high = new_high;
      extent = std::max(extent, stop->tail - stop->head);
    }
    if (lattice_.fourpos) extent = lattice_.widths[first->width_class] - 1;
    size_t slot = open({{}, {}, low, high, extent, first->width_class}, stop - first);
    for (const Entry* entry = first; entry < stop; ++entry) {
      place(slot++, entry->token,
            (entry->head - low) | (entry->tail - low) << 8 | entry->segment << 16);
    }
    return stop;
  }

  // Cuts the partners of one segment's tiles down to the runs that the mask leaves.
  void narrow(i32 first, i32 count) {
    if (lattice_.fourpos) sort_tiles(first, count);
    const Mask& mask = lattice_.mask;
    std::vector<Bounds> bounds;
    for (i32 i = first; i < first + count; ++i) {
      std::array<i32, kTile> tokens;
      i32 size = 0;
      for (const Slot* slot = &out_.slots[size_t(i) * kTile]; size < kTile && slot->token >= 0;) {
        tokens[size++] = slot++->token;
      }
      bounds.push_back(lattice_.bounds_of(tokens.data(), tokens.data() + size));
    }
    // The tiles whose first head lies in this range, less those at either end that are hidden.
    const auto run = [&](i32 own, i64 lowest, i64 highest, auto is_hidden) {
      const auto from = [&](i64 head) {
        const auto is_before = [&](const Bounds& b) { return b.first_head < head; };
        return i32(std::partition_point(bounds.begin(), bounds.end(), is_before) - bounds.begin());
      };
      i32 start = from(lowest - kTilePositions), stop = from(highest + 1);
      while (is_hidden(bounds[start])) ++start;
      while (is_hidden(bounds[stop - 1])) --stop;
      return Range{start - own, stop - start};
    };
    const i64 widest = lattice_.fourpos ? lattice_.widths.back() : 0;
    for (i32 i = 0; i < count; ++i) {
      const Bounds& own = bounds[i];
      const i64 earliest = std::max(own.first_head - mask.after,
                                    mask.causal ? own.first_tail - widest : -kUnlimited);
      Tile& tile = out_.tiles[first + i];
      tile.keys = run(i, own.first_head - mask.before, mask.last_seen(own),
                      [&](const Bounds& keys) { return mask.hides_all(own, keys); });
      tile.queries = run(i, earliest, own.last_head + mask.before,
                         [&](const Bounds& queries) { return mask.hides_all(queries, own); });
    }
  }

  // By position. Under FourPos they were made width by width.
  void sort_tiles(i32 first, i32 count) {
    const std::vector<Tile> tiles(out_.tiles.begin() + first, out_.tiles.end());
    const std::vector<Slot> slots(out_.slots.begin() + size_t(first) * kTile, out_.slots.end());
    std::vector<i32> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](i32 a, i32 b) { return tiles[a].low < tiles[b].low; });
    for (i32 i = 0; i < count; ++i) {
      out_.tiles[first + i] = tiles[order[i]];
      for (size_t s = 0; s < kTile; ++s) {
        const Slot slot = out_.slots[size_t(first + i) * kTile + s] =
            slots[size_t(order[i]) * kTile + s];
        if (slot.token >= 0) place(size_t(first + i) * kTile + s, slot.token, slot.packed);
      }
    }
  }

  // Padding and wide spans go in tiles without partners, where the kernels write zeros.
  void add_unattended() {
    std::vector<i32> tokens = lattice_.padding;
    for (const Segment& segment : lattice_.segments) {
      const auto first = lattice_.members.begin() + segment.wide.start;
      tokens.insert(tokens.end(), first, first + segment.wide.size);
    }
    for (size_t i = 0, slot = 0; i < tokens.size(); ++i) {
      if (i % kTile == 0) slot = open(Tile{}, 0);
      place(slot++, tokens[i], 0);
    }
  }

  // The first slot of a new tile. All but `filled` of them are empty.
  size_t open(const Tile& tile, size_t filled) {
    out_.tiles.push_back(tile);
    out_.slots.resize(out_.slots.size() + kTile);
    std::fill(out_.slots.end() - (kTile - filled), out_.slots.end(), Slot{-1, 0});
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
  Records<Entry> entries_;
};

}  // namespace lattice
