// A vector for large arrays. Touching fresh memory is most of what planning a large batch costs.
#pragma once

#include <cstddef>
#include <new>
#include <utility>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lattice {

template <class T>
struct RecordAllocator {
  using value_type = T;
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  RecordAllocator() = default;
  template <class U>
  RecordAllocator(const RecordAllocator<U>&) {}
  bool operator==(const RecordAllocator&) const { return true; }
  bool operator!=(const RecordAllocator&) const { return false; }

  static bool is_large(std::size_t count) { return count * sizeof(T) >= kHugePage / 2; }

  // A large array asks for huge pages, as NumPy's do.
  T* allocate(std::size_t count) {
    if (!is_large(count)) return static_cast<T*>(::operator new(count * sizeof(T)));
    const std::size_t bytes = (count * sizeof(T) + kHugePage - 1) / kHugePage * kHugePage;
    void* memory = ::operator new(bytes, std::align_val_t{kHugePage});
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return static_cast<T*>(memory);
  }

  void deallocate(T* memory, std::size_t count) {
    if (is_large(count)) return ::operator delete(memory, std::align_val_t{kHugePage});
    ::operator delete(memory);
  }

  // `resize` leaves new records unwritten, since they are all written next.
  template <class U>
  void construct(U*) {}
  template <class U, class V>
  void construct(U* at, V&& value) {
    new (at) U(std::forward<V>(value));
  }
};

template <class T>
using Records = std::vector<T, RecordAllocator<T>>;

}  // namespace lattice
