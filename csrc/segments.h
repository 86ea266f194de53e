// Checks the spans and groups them into segments: turns, or under `full` samples.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "mask.h"
#include "records.h"

namespace lattice {

constexpr i64 kLimit = i64{1} << 29;  // sums and differences of positions then fit 32 bits

struct Columns {  // all but head and tail may be null
  i64 size;
  const i64 *head, *tail, *sample, *turn;
  const bool *is_role, *padding;
};

struct Span {
  i32 head, tail;
  i32 sample;     // -1 for padding
  i32 turn_role;  // 2 * turn + is_role
  i32 turn() const { return turn_role >> 1; }
  bool is_role() const { return turn_role & 1; }
  i32 width() const { return tail - head + 1; }
  i64 segment(const Mask& mask) const { return i64{sample} << 32 | (mask.by_turn ? turn() : 0); }
};

struct Range {  // of `members`
  i32 start = 0, size = 0;
  i32 stop() const { return start + size; }
};

struct Segment {
  Range all;
  i32 low, high;  // lowest head, highest tail
  i32 sample, turn;
  Range roles, wide;
};

struct Lattice {
  Records<Span> spans;
  Records<i32> members;  // tokens by segment, width class and head; then shorter lists of them
  std::vector<Segment> segments;
  std::vector<i32> padding;
  std::vector<i32> widths;   // distinct, ascending
  Records<i32> width_class;  // for FourPos, each token's place in `widths`; else empty

  Mask mask{};
  bool fourpos = false;
  i32 class_of(i32 token) const { return fourpos ? width_class[token] : 0; }

  Bounds bounds_of(const i32* first, const i32* last) const {
    Bounds bounds{kLimit, -kLimit, kLimit, -kLimit};
    for (; first != last; ++first) {
      const i64 head = spans[*first].head, tail = spans[*first].tail;
      bounds = {std::min(bounds.first_head, head), std::max(bounds.last_head, head),
                std::min(bounds.first_tail, tail), std::max(bounds.last_tail, tail)};
    }
    return bounds;
  }
};

[[noreturn]] inline void refuse(const char* name, i64 token, i64 value, const std::string& cause) {
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) + " at token " +
                              std::to_string(token) + ", " + cause);
}

inline Span checked_span(const Columns& in, i64 i) {
  const i64 head = in.head[i], tail = in.tail[i];
  const i64 sample = in.sample ? in.sample[i] : 0, turn = in.turn ? in.turn[i] : 0;
  if (head <= -kLimit || head >= kLimit) refuse("head", i, head, "beyond the limit of 2**29");
  if (tail < head) refuse("tail", i, tail, "before its head " + std::to_string(head));
  if (tail >= kLimit) refuse("tail", i, tail, "beyond the limit of 2**29");
  if (sample < 0 || sample > INT32_MAX) refuse("sample", i, sample, "outside 0 to 2**31 - 1");
  if (turn < 0 || turn >= kLimit) refuse("turn", i, turn, "outside 0 to 2**29 - 1");
  return {i32(head), i32(tail), i32(sample), i32(2 * turn + (in.is_role && in.is_role[i]))};
}

// A stable radix sort, which skips the bytes on which all keys agree.
template <class Key>
void sort_by(i32* first, i32* last, Key key, std::vector<i32>& scratch) {
  const auto before = [&](i32 a, i32 b) { return key(a) < key(b); };
  if (std::is_sorted(first, last, before)) return;
  i64 differing = 0;
  for (i32* it = first; it != last; ++it) differing |= key(*it) ^ key(*first);
  for (int shift = 0; shift < 64; shift += 8) {
    const int used = (differing >> shift) & 255;
    if (!used) continue;
    std::array<i32, 257> place;
    std::fill_n(place.begin(), used + 2, 0);
    scratch.assign(first, last);
    for (i32 item : scratch) ++place[((key(item) >> shift) & used) + 1];
    for (int digit = 0; digit < used; ++digit) place[digit + 1] += place[digit];
    for (i32 item : scratch) first[place[(key(item) >> shift) & used]++] = item;
  }
}

// Fills `spans`, `members`, `padding` and `widths`. True if the segments come one after another.
inline bool read_spans(const Columns& in, Lattice& lattice) {
  auto& widths = lattice.widths;
  lattice.spans.resize(in.size);
  lattice.members.reserve(in.size + in.size / 4);
  lattice.members.resize(in.size);
  Span* spans = lattice.spans.data();
  i32* member = lattice.members.data();
  std::array<bool, 256> seen{};
  bool in_order = true;
  for (i64 i = 0, previous = 0; i < in.size; ++i) {
    if (in.padding && in.padding[i]) {
      spans[i] = {0, 0, -1, 0};
      lattice.padding.push_back(i32(i));
      continue;
    }
    const Span span = spans[i] = checked_span(in, i);
    *member++ = i32(i);
    const i64 segment = span.segment(lattice.mask);
    in_order &= segment >= previous;
    previous = segment;
    if (const i32 width = span.width(); width >= 256 || !seen[width]) {
      if (width < 256) seen[width] = true;
      widths.push_back(width);
    }
  }
  lattice.members.resize(member - lattice.members.data());
  if (widths.empty()) widths.push_back(1);  // so that a FourPos table is never empty
  std::sort(widths.begin(), widths.end());
  widths.erase(std::unique(widths.begin(), widths.end()), widths.end());
  return in_order;
}

inline void find_width_classes(Lattice& lattice) {
  const auto& widths = lattice.widths;
  lattice.width_class.assign(lattice.spans.size(), 0);
  for (i32 token : lattice.members) {
    const i32 width = lattice.spans[token].width();
    // The common widths run from 1 with no gap, which spares them the search.
    const bool in_run = width <= i32(widths.size()) && widths[width - 1] == width;
    lattice.width_class[token] =
        in_run ? width - 1
               : i32(std::lower_bound(widths.begin(), widths.end(), width) - widths.begin());
  }
}

// Spans of more than `widest` positions are listed apart, since no tile can hold them.
inline Lattice group(const Columns& in, const Mask& mask, bool fourpos, i32 widest) {
  if (in.size >= kLimit) throw std::invalid_argument("head has 2**29 tokens or more");
  Lattice lattice;
  lattice.mask = mask;
  lattice.fourpos = fourpos;
  const bool in_order = read_spans(in, lattice);
  if (fourpos) find_width_classes(lattice);

  const Span* spans = lattice.spans.data();
  auto& members = lattice.members;
  std::vector<i32> scratch;
  const i32 live = i32(members.size());
  const auto segment_of = [&](i32 token) { return spans[token].segment(mask); };
  if (!in_order) sort_by(members.data(), members.data() + live, segment_of, scratch);

  for (i32 start = 0, stop = 0; start < live; start = stop) {
    const Span first = spans[members[start]];
    const i64 key = first.segment(mask);
    const i32 roles = i32(members.size());
    i32 low = first.head, high = first.tail;
    bool by_head = true;
    for (i32 previous = first.head; stop < live; ++stop) {
      const i32 token = members[stop];
      const Span span = spans[token];
      if (span.segment(mask) != key) break;
      low = std::min(low, span.head);
      high = std::max(high, span.tail);
      by_head &= span.head >= previous;
      previous = span.head;
      if (span.is_role() && mask.by_turn) members.push_back(token);
    }
    const auto place = [&](i32 token) {
      return i64{lattice.class_of(token)} << 32 | (spans[token].head - low);
    };
    if (fourpos || !by_head) sort_by(members.data() + start, members.data() + stop, place, scratch);

    const i32 wide = i32(members.size());
    if (!fourpos && lattice.widths.back() > widest) {
      for (i32 i = start; i < stop; ++i) {
        if (const i32 token = members[i]; spans[token].width() > widest) members.push_back(token);
      }
    }
    lattice.segments.push_back({{start, stop - start},
                                low,
                                high,
                                first.sample,
                                i32(key),
                                {roles, wide - roles},
                                {wide, i32(members.size()) - wide}});
  }
  return lattice;
}

}  // namespace lattice
