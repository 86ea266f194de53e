// Visible pairs that no tile pair holds: those across turns, and those with a wide span.
// They are kept as ranges of `members`, so their size is linear in tokens.
#pragma once

#include "tiles.h"

namespace lattice {

// The role tokens of a turn, or all its tokens, have `partners` in the turns beside it.
struct Crossing {
  bool roles_only = true;
  Range partners;
  Range own(const Segment& segment) const { return roles_only ? segment.roles : segment.all; }
};

struct Crossings {  // one for each segment
  std::vector<Crossing> as_query, as_key;
};

// Read by kernels/lattice_attn/fused/links.py.
struct Link {
  i32 token, slot;
  Range across, within;
};

inline Crossings find_crossings(Lattice& lattice, Mask mask) {
  const auto& segments = lattice.segments;
  const size_t count = segments.size();
  Crossings crossings{std::vector<Crossing>(count), std::vector<Crossing>(count)};
  const auto follows = [&](size_t i) {
    return i > 0 && i < count && segments[i].sample == segments[i - 1].sample &&
           segments[i].turn == segments[i - 1].turn + 1;
  };
  for (size_t i = 0; i < count; ++i) {
    if (mask == Mask::hierarchical) {
      auto& members = lattice.members;
      const i32 start = i32(members.size());
      for (Range roles : {follows(i) ? segments[i - 1].roles : Range{},
                          follows(i + 1) ? segments[i + 1].roles : Range{}}) {
        for (i32 m = roles.start; m < roles.stop(); ++m) members.push_back(i32{members[m]});
      }
      crossings.as_query[i] = crossings.as_key[i] = {true, {start, i32(members.size()) - start}};
    } else if (mask == Mask::adjacent && follows(i)) {
      crossings.as_query[i] = {true, segments[i - 1].all};
      crossings.as_key[i - 1] = {false, segments[i].roles};
    } else if (mask == Mask::interlace && follows(i)) {
      crossings.as_query[i] = {false, segments[i - 1].roles};
      crossings.as_key[i - 1] = {true, segments[i].all};
    }
  }
  return crossings;
}

inline std::vector<Link> list_links(const Lattice& lattice, const Tiling& tiling,
                                    const std::vector<Crossing>& crossings) {
  std::vector<Link> links;
  for (size_t index = 0; index < crossings.size(); ++index) {
    const Segment& segment = lattice.segments[index];
    const Crossing& crossing = crossings[index];
    if (!segment.wide.size && !crossing.partners.size) continue;
    const Range candidates = segment.wide.size ? segment.all : crossing.own(segment);
    for (i32 i = candidates.start; i < candidates.stop(); ++i) {
      const i32 token = lattice.members[i];
      const Span& span = lattice.spans[token];
      const bool crosses = span.is_role() || !crossing.roles_only;
      const bool wide = segment.wide.size && span.width() > kTilePositions;
      links.push_back({token, tiling.slot_of[token], crosses ? crossing.partners : Range{},
                       wide ? segment.all : segment.wide});
    }
  }
  return links;
}

}  // namespace lattice
