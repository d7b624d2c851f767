// A vector of plain values that allocates nothing while it is short. A small node runs in about
// a microsecond, so even allocating its shapes would slow it down.
#pragma once

#include <algorithm>
#include <cassert>
#include <iterator>
#include <vector>

namespace glufuse {

template <class T, size_t Capacity>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(size_t count, T value = {}) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  template <class Iterator, class = typename std::iterator_traits<Iterator>::value_type>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(T(*first));
  }

  size_t size() const { return spilled_.empty() ? size_ : spilled_.size(); }
  bool empty() const { return size() == 0; }
  T* data() { return spilled_.empty() ? values_ : spilled_.data(); }
  const T* data() const { return spilled_.empty() ? values_ : spilled_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  T& operator[](size_t index) { return data()[Checked(index)]; }
  const T& operator[](size_t index) const { return data()[Checked(index)]; }
  T& back() { return (*this)[size() - 1]; }
  const T& back() const { return (*this)[size() - 1]; }

  void push_back(T value) {
    if (!spilled_.empty() || size_ == Capacity) return Spill(value);
    values_[size_++] = value;
  }
  void pop_back() {
    assert(!empty());
    if (!spilled_.empty()) return spilled_.pop_back();
    --size_;
  }
  void resize(size_t count, T value = {}) {
    while (size() > count) pop_back();
    while (size() < count) push_back(value);
  }
  // It copies `values`, which may be this vector itself.
  void insert(const T* place, const SmallVector values) {
    const ptrdiff_t index = place - begin();
    for (const T& value : values) push_back(value);
    std::rotate(begin() + index, end() - values.size(), end());
  }
  void erase(T* place) {
    std::copy(place + 1, end(), place);
    pop_back();
  }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const SmallVector& other) const { return !(*this == other); }
  bool operator<(const SmallVector& other) const {
    return std::lexicographical_compare(begin(), end(), other.begin(), other.end());
  }

 private:
  // AddressSanitizer cannot see an index past the end that is still within the capacity.
  size_t Checked(size_t index) const {
    assert(index < size());
    return index;
  }

  __attribute__((noinline)) void Spill(T value) {
    spilled_.insert(spilled_.end(), values_, values_ + size_);
    size_ = 0;
    spilled_.push_back(value);
  }

  // All the values are either here or in `spilled_`.
  T values_[Capacity] = {};
  size_t size_ = 0;
  std::vector<T> spilled_;
};

}  // namespace glufuse
