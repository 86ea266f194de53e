// Visible pairs that no tile pair holds: those across turns, and those with a wide span.
// They are kept as ranges of `members`, so their size is linear in tokens.
#pragma once

#include "tiles.h"

namespace lattice {

constexpr i32 kLinkLanes = 4;  // a link with more partners is long, and is listed once for each lane

// Whose gradients a link's backward pass works out. Where all partners of a long link have no other
// partner, it does theirs too, which spares working each pair out twice.
enum class Duty : i32 { own_side, both_sides, neither_side };

// The role tokens of a turn, or all its tokens, have `partners` in the turns beside it.
struct Crossing {
  bool roles_only = true;
  Range partners;
  Duty duty = Duty::own_side;
  Range own(const Segment& segment) const { return roles_only ? segment.roles : segment.all; }
};

struct Crossings {  // one for each segment
  std::vector<Crossing> as_query, as_key;
};

// Read by kernels/lattice_attn/fused/links.py.
struct Link {
  i32 token, slot;
  Range across, within;
  Duty duty;
  i32 partners() const { return across.size + within.size; }
};

// The role tokens of `hub` and all tokens of `other` are partners.
inline void join(const Segment& hub, Crossing& of_hub, const Segment& other, Crossing& of_other) {
  const bool sole = hub.roles.size == 1 && !hub.wide.size && !other.wide.size;
  const bool shared = sole && other.all.size > kLinkLanes;
  of_hub = {true, other.all, shared ? Duty::both_sides : Duty::own_side};
  of_other = {false, hub.roles, shared ? Duty::neither_side : Duty::own_side};
}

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
      join(segments[i], crossings.as_query[i], segments[i - 1], crossings.as_key[i - 1]);
    } else if (mask == Mask::interlace && follows(i)) {
      join(segments[i - 1], crossings.as_key[i - 1], segments[i], crossings.as_query[i]);
    }
  }
  return crossings;
}

// Long links come first, the longest leading, so that none starts when the rest of the GPU is done.
inline std::vector<Link> list_links(const Lattice& lattice, const Tiling& tiling,
                                    const std::vector<Crossing>& crossings, bool of_queries) {
  std::vector<Link> links, long_links;
  for (size_t index = 0; index < crossings.size(); ++index) {
    const Segment& segment = lattice.segments[index];
    const Crossing& crossing = crossings[index];
    if (!segment.wide.size && !crossing.partners.size) continue;
    if (!of_queries && crossing.duty == Duty::neither_side) continue;  // keys have no forward pass
    const Range candidates = segment.wide.size ? segment.all : crossing.own(segment);
    for (i32 i = candidates.start; i < candidates.stop(); ++i) {
      const i32 token = lattice.members[i];
      const Span& span = lattice.spans[token];
      const bool crosses = span.is_role() || !crossing.roles_only;
      const bool wide = segment.wide.size && span.width() > kTilePositions;
      const Link link{token, tiling.slot_of[token], crosses ? crossing.partners : Range{},
                      wide ? segment.all : segment.wide, crossing.duty};
      (link.partners() > kLinkLanes ? long_links : links).push_back(link);
    }
  }
  std::stable_sort(long_links.begin(), long_links.end(),
                   [](const Link& a, const Link& b) { return a.partners() > b.partners(); });
  links.insert(links.begin(), long_links.size() * kLinkLanes, Link{});
  for (size_t i = 0; i < long_links.size() * kLinkLanes; ++i) links[i] = long_links[i / kLinkLanes];
  return links;
}

}  // namespace lattice
