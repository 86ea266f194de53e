// lattice_attn._planner: from arrays of spans to the arrays of a Layout. It does not link torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "blocks.h"

namespace py = pybind11;
using namespace lattice;
using namespace py::literals;

namespace {

template <class T>
using Column = py::array_t<T, py::array::c_style>;

template <class T>
const T* data_of(const std::optional<Column<T>>& column, py::ssize_t size) {
  if (column && column->size() != size) throw std::invalid_argument("columns differ in length");
  return column ? column->data() : nullptr;
}

template <class Record>
py::array_t<i32> rows_of(const Records<Record>& records, py::handle owner) {
  const std::array<size_t, 2> shape{records.size(), sizeof(Record) / sizeof(i32)};
  return py::array_t<i32>(shape, reinterpret_cast<const i32*>(records.data()), owner);
}

// Hands the records over to NumPy, without a copy, as rows of int32.
template <class Record>
py::array_t<i32> rows_of(Records<Record>&& records) {
  auto* owned = new Records<Record>(std::move(records));
  return rows_of(*owned,
                 py::capsule(owned, [](void* p) { delete static_cast<Records<Record>*>(p); }));
}

// What both plans start from. It never changes once it is built.
struct Grouping {
  Lattice lattice;
  Crossings crossings;
  i32 radius;

  Grouping(const Column<i64>& head, const Column<i64>& tail,
           const std::optional<Column<i64>>& sample, const std::optional<Column<i64>>& turn,
           const std::optional<Column<bool>>& is_role, const std::optional<Column<bool>>& padding,
           const std::array<i64, 8>& m, bool fourpos) {
    const py::ssize_t size = head.size();
    const Columns columns{size,
                          head.data(),
                          data_of<i64>(tail, size),
                          data_of(sample, size),
                          data_of(turn, size),
                          data_of(is_role, size),
                          data_of(padding, size)};
    const Mask mask{m[0] != 0, m[1] != 0, m[2] != 0, m[3] != 0, m[4] != 0, m[5], m[6], m[7]};
    const py::gil_scoped_release unlocked;
    lattice = group(columns, mask, fourpos, kTilePositions);
    crossings = find_crossings(lattice);
    radius = radius_of(lattice, crossings.as_query);
  }
};

py::dict plan_tiles(const py::object& owner) {
  const auto& [lattice, crossings, radius] = owner.cast<const Grouping&>();
  Tiling tiling;
  Records<Link> query_links, key_links;
  {
    const py::gil_scoped_release unlocked;
    tiling = Tiler(lattice).run();
    query_links = list_links(lattice, tiling, crossings.as_query, true);
    key_links = list_links(lattice, tiling, crossings.as_key, false);
    for (const Link& link : query_links) tiling.slots[link.slot].packed |= kHasLinks;
  }
  return py::dict(
      "tiles"_a = rows_of(std::move(tiling.tiles)), "slots"_a = rows_of(std::move(tiling.slots)),
      "query_links"_a = rows_of(std::move(query_links)),
      "key_links"_a = rows_of(std::move(key_links)), "members"_a = rows_of(lattice.members, owner),
      "width_class"_a = rows_of(lattice.width_class, owner), "split"_a = tiling.split);
}

py::dict plan_blocks(const py::object& owner) {
  const auto& [lattice, crossings, radius] = owner.cast<const Grouping&>();
  Blocking blocking;
  {
    const py::gil_scoped_release unlocked;
    blocking = Blocker(lattice).run(crossings.as_query);
  }
  return py::dict("blocks"_a = rows_of(std::move(blocking.blocks)),
                  "buckets"_a = rows_of(std::move(blocking.buckets)),
                  "members"_a = rows_of(std::move(blocking.members)),
                  "width_class"_a = rows_of(lattice.width_class, owner));
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  using Integers = const std::optional<Column<i64>>&;
  using Flags = const std::optional<Column<bool>>&;
  module.attr("TILE") = kTile;
  module.attr("LINK_LANES") = kLinkLanes;
  py::class_<Grouping>(module, "Grouping")
      .def(py::init<const Column<i64>&, const Column<i64>&, Integers, Integers, Flags, Flags,
                    const std::array<i64, 8>&, bool>())
      .def_readonly("radius", &Grouping::radius)
      .def_property_readonly("widths", [](const Grouping& self) { return self.lattice.widths; })
      .def_property_readonly("spans",
                             [](const py::object& self) {
                               return rows_of(self.cast<const Grouping&>().lattice.spans, self);
                             })
      .def("tiles", &plan_tiles)
      .def("blocks", &plan_blocks);
}
