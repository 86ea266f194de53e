// lattice_attn._planner: from arrays of spans to the arrays of a Layout. It does not link torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "blocks.h"

namespace py = pybind11;
using namespace lattice;

namespace {

template <class T>
using Column = py::array_t<T, py::array::c_style>;

template <class T>
const T* data_of(const std::optional<Column<T>>& column, py::ssize_t size) {
  if (column && column->size() != size) throw std::invalid_argument("columns differ in length");
  return column ? column->data() : nullptr;
}

// Hands the records to NumPy, without a copy, as rows of int32.
template <class Record>
py::array_t<i32> rows_of(std::vector<Record>& records) {
  using Records = std::vector<Record>;
  auto* owned = new Records(std::move(records));
  const py::capsule owner(owned, [](void* p) { delete static_cast<Records*>(p); });
  const std::array<size_t, 2> shape{owned->size(), sizeof(Record) / sizeof(i32)};
  return py::array_t<i32>(shape, reinterpret_cast<const i32*>(owned->data()), owner);
}

py::dict plan(const Column<i64>& head, const std::optional<Column<i64>>& tail,
              const std::optional<Column<i64>>& sample, const std::optional<Column<i64>>& turn,
              const std::optional<Column<bool>>& is_role,
              const std::optional<Column<bool>>& padding, int mask_number, bool fourpos) {
  const py::ssize_t size = head.size();
  const Columns columns{size,
                        head.data(),
                        tail ? data_of(tail, size) : head.data(),
                        data_of(sample, size),
                        data_of(turn, size),
                        data_of(is_role, size),
                        data_of(padding, size)};
  const Mask mask = static_cast<Mask>(mask_number);
  Lattice lattice;
  Tiling tiling;
  Blocking blocking;
  std::vector<Link> query_links, key_links;
  {
    const py::gil_scoped_release unlocked;
    lattice = group(columns, mask, fourpos, kTilePositions);
    const Crossings crossings = find_crossings(lattice, mask);
    tiling = Tiler(lattice).run();
    blocking = Blocker(lattice).run(crossings.as_query);
    query_links = list_links(lattice, tiling, crossings.as_query, true);
    key_links = list_links(lattice, tiling, crossings.as_key, false);
    for (const Link& link : query_links) tiling.slots[link.slot].packed |= kHasLinks;
  }
  using namespace py::literals;
  return py::dict("spans"_a = rows_of(lattice.spans), "members"_a = rows_of(lattice.members),
                  "widths"_a = rows_of(lattice.widths),
                  "width_class"_a = rows_of(lattice.width_class), "tiles"_a = rows_of(tiling.tiles),
                  "slots"_a = rows_of(tiling.slots), "query_links"_a = rows_of(query_links),
                  "key_links"_a = rows_of(key_links), "blocks"_a = rows_of(blocking.blocks),
                  "buckets"_a = rows_of(blocking.buckets), "split"_a = tiling.split,
                  "radius"_a = blocking.radius);
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  module.attr("TILE") = kTile;
  module.attr("LINK_LANES") = kLinkLanes;
  module.def("plan", &plan);
}
