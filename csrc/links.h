// Visible pairs that no tile pair holds: those across turns, and those with a wide span.
// They are kept as ranges of `members`, so their size is linear in tokens.
#pragma once

#include "tiles.h"

namespace lattice {

constexpr i32 kLinkLanes =
    4;  // a link with more partners is long, and is listed once for each lane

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

// Read by kernels/lattice_attn/backends/fused/links.py.
struct Link {
  i32 token, slot;
  Range across, within;
  Duty duty;
  i32 partners() const { return across.size + within.size; }
};

// Where one role token is the only partner of a whole turn, it works out that turn's gradients too.
inline void share_duty(const Segment& hub, Crossing& of_hub, const Segment& turn,
                       Crossing& of_turn) {
  if (hub.roles.size != 1 || hub.wide.size || turn.wide.size || turn.all.size <= kLinkLanes) return;
  of_hub.duty = Duty::both_sides;
  of_turn.duty = Duty::neither_side;
}

inline Crossings find_crossings(Lattice& lattice) {
  const auto& segments = lattice.segments;
  const Mask& mask = lattice.mask;
  const size_t count = segments.size();
  Crossings crossings{std::vector<Crossing>(count), std::vector<Crossing>(count)};
  auto& [as_query, as_key] = crossings;
  const auto follows = [&](size_t i) {
    return i > 0 && i < count && segments[i].sample == segments[i - 1].sample &&
           segments[i].turn == segments[i - 1].turn + 1;
  };
  const auto part = [&](bool present, size_t i, bool roles) {
    return !present ? Range{} : roles ? segments[i].roles : segments[i].all;
  };
  const auto joined = [&](Range first, Range second) {
    if (!first.size || !second.size) return first.size ? first : second;
    auto& members = lattice.members;
    const Range both{i32(members.size()), first.size + second.size};
    for (Range range : {first, second}) {
      for (i32 m = range.start; m < range.stop(); ++m) members.push_back(i32{members[m]});
    }
    return both;
  };
  for (size_t i = 0; mask.by_turn && i < count; ++i) {
    const bool back = follows(i), on = follows(i + 1);
    as_query[i] = {mask.from_roles, joined(part(back, i - 1, mask.to_roles),
                                           part(on && mask.ahead, i + 1, mask.to_roles))};
    const bool is_mutual = mask.ahead && mask.from_roles == mask.to_roles;
    as_key[i] =
        is_mutual ? as_query[i]
                  : Crossing{mask.to_roles, joined(part(back && mask.ahead, i - 1, mask.from_roles),
                                                   part(on, i + 1, mask.from_roles))};
    if (!back || mask.ahead || mask.from_roles == mask.to_roles) continue;
    if (mask.from_roles) {
      share_duty(segments[i], as_query[i], segments[i - 1], as_key[i - 1]);
    } else {
      share_duty(segments[i - 1], as_key[i - 1], segments[i], as_query[i]);
    }
  }
  return crossings;
}

// The lowest head and the highest tail of the members in `range`.
inline std::pair<i32, i32> extent_of(const Lattice& lattice, Range range) {
  const i32* first = lattice.members.data() + range.start;
  const Bounds bounds = lattice.bounds_of(first, first + range.size);
  return {i32(bounds.first_head), i32(bounds.last_tail)};
}

// No visible pair has a greater distance.
inline i32 radius_of(const Lattice& lattice, const std::vector<Crossing>& as_query) {
  i32 radius = 0;
  for (size_t i = 0; i < as_query.size(); ++i) {
    const Segment& segment = lattice.segments[i];
    radius = std::max(radius, segment.high - segment.low);
    const Range own = as_query[i].own(segment), partners = as_query[i].partners;
    if (!own.size || !partners.size) continue;
    const auto [low, high] =
        as_query[i].roles_only ? extent_of(lattice, own) : std::pair{segment.low, segment.high};
    const auto [their_low, their_high] = extent_of(lattice, partners);
    radius = std::max({radius, their_high - low, high - their_low});
  }
  return std::min(radius, lattice.mask.farthest());
}

// Long links come first, the longest leading, so that none starts when the rest of the GPU is done.
inline Records<Link> list_links(const Lattice& lattice, const Tiling& tiling,
                                const std::vector<Crossing>& crossings, bool of_queries) {
  Records<Link> links, long_links;
  links.reserve(crossings.size());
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
