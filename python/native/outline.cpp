// Tells whether a tree of Python objects is still as it was, many times faster than Python can.
#include <unordered_map>
#include <vector>

#include "bindings.h"

namespace tilefuse::python {
namespace {

namespace nb = nanobind;

/// Holds the tree's names, types, numbers and strings, but none of its members, so it keeps no
/// model or weight alive. A member may be replaced by another of its type.
class Outline {
 public:
  /// Members are the instances of `opened`, whose attributes are outlined too, and of `closed`.
  /// Attributes with a name in `ignored` may hold anything.
  Outline(nb::handle root, nb::handle opened, nb::handle closed, nb::handle ignored) {
    Builder builder{opened, closed, ignored, {}};
    add(nullptr, root.ptr(), builder);
    member_count_ = static_cast<Py_ssize_t>(builder.places.size());
  }

  /// The members, always in the same order, or None if the tree has changed.
  nb::object members(nb::handle root) {
    const nb::object found = nb::steal(PyList_New(member_count_));
    if (!found.is_valid()) throw nb::python_error();
    Walk walk{found.ptr()};
    return matches(nullptr, root.ptr(), walk) ? found : nb::none();
  }

 private:
  enum class Kind : std::uint8_t {
    kAny,
    kValue,
    kAddress,
    kRepeat,
    kClosed,
    kOpened,
    kDict,
    kList
  };

  struct Entry {
    PyObject* key;
    PyObject* expected;  ///< A value or a type, which `held_` keeps, or a mere address.
    std::int32_t count;  ///< Of a container's entries; for a repeat, the member's place.
    Kind kind;
  };

  struct Builder {
    nb::handle opened, closed, ignored;
    std::unordered_map<PyObject*, std::int32_t> places;
    int depth = 0;
  };

  struct Walk {
    PyObject* members;
    Py_ssize_t member = 0;
    std::size_t entry = 0;
    std::size_t visit = 0;
  };

  static PyObject* type_of(PyObject* object) {
    return reinterpret_cast<PyObject*>(Py_TYPE(object));
  }

  static bool is_plain_value(PyObject* object) {
    return object == Py_None || PyLong_Check(object) || PyFloat_Check(object) ||
           PyUnicode_Check(object);
  }

  void record(PyObject* key, PyObject* expected, Py_ssize_t count, Kind kind) {
    if (key != nullptr) held_.append(nb::handle(key));
    if (expected != nullptr && kind != Kind::kAddress) held_.append(nb::handle(expected));
    entries_.push_back({key, expected, static_cast<std::int32_t>(count), kind});
  }

  void add(PyObject* key, PyObject* value, Builder& builder) {
    constexpr int kMaxDepth = 200;  // Only a container that holds itself is deeper.
    if (key != nullptr && PySet_Contains(builder.ignored.ptr(), key) == 1)
      return record(key, nullptr, 0, Kind::kAny);
    if (is_plain_value(value)) return record(key, value, 0, Kind::kValue);
    if (const auto seen = builder.places.find(value); seen != builder.places.end())
      return record(key, nullptr, seen->second, Kind::kRepeat);
    if (builder.depth > kMaxDepth) return record(key, value, 0, Kind::kAddress);
    ++builder.depth;
    const bool is_opened = nb::isinstance(value, builder.opened);
    if (is_opened || nb::isinstance(value, builder.closed)) {
      builder.places.emplace(value, static_cast<std::int32_t>(builder.places.size()));
      record(key, type_of(value), 0, is_opened ? Kind::kOpened : Kind::kClosed);
      if (is_opened) add(nullptr, attributes_of(value).ptr(), builder);
    } else if (PyDict_Check(value)) {
      record(key, type_of(value), PyDict_GET_SIZE(value), Kind::kDict);
      for (const auto [name, item] : nb::borrow<nb::dict>(value))
        add(name.ptr(), item.ptr(), builder);
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
      record(key, type_of(value), PySequence_Fast_GET_SIZE(value), Kind::kList);
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i)
        add(nullptr, PySequence_Fast_GET_ITEM(value, i), builder);
    } else {
      record(key, value, 0, Kind::kAddress);
    }
    --builder.depth;
  }

  static nb::object attributes_of(PyObject* object) {
    nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
    if (!attributes.is_valid()) throw nb::python_error();
    return attributes;
  }

  /// Weights have pushed the tree out of the caches since the last walk, and following pointers
  /// would wait for each in turn. So this walk fetches what the last one went on to read.
  void visit(const void* address, int lines, Walk& walk) {
    constexpr std::size_t kAhead = 24;
    if (visited_.size() < walk.visit + lines + kAhead) visited_.resize(walk.visit + lines + kAhead);
    for (std::ptrdiff_t line = 0; line < lines; ++line, ++walk.visit) {
      __builtin_prefetch(visited_[walk.visit + kAhead]);
      visited_[walk.visit] = static_cast<const char*>(address) + 64 * line;
    }
  }

  bool matches(PyObject* key, PyObject* value, Walk& walk) {
    const Entry& entry = entries_[walk.entry++];
    if (key != entry.key) return false;
    switch (entry.kind) {
      case Kind::kAny: return true;
      case Kind::kValue:
      case Kind::kAddress: return value == entry.expected;
      case Kind::kRepeat: return value == PyList_GET_ITEM(walk.members, entry.count);
      default: break;
    }
    visit(value, 1, walk);
    if (type_of(value) != entry.expected) return false;
    if (entry.kind == Kind::kDict) return matches_items(value, entry.count, walk);
    if (entry.kind == Kind::kList) {
      bool same = PySequence_Fast_GET_SIZE(value) == entry.count;
      for (Py_ssize_t i = 0; same && i < entry.count; ++i)
        same = matches(nullptr, PySequence_Fast_GET_ITEM(value, i), walk);
      return same;
    }
    PyList_SET_ITEM(walk.members, walk.member++, Py_NewRef(value));
    return entry.kind == Kind::kClosed || matches(nullptr, attributes_of(value).ptr(), walk);
  }

  bool matches_items(PyObject* dict, int count, Walk& walk) {
    if (PyDict_GET_SIZE(dict) != count) return false;
    if (count == 0) return true;
    visit(reinterpret_cast<PyDictObject*>(dict)->ma_keys, 2 + count / 4, walk);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value) != 0;) {
      if (!matches(key, value, walk)) return false;
    }
    return true;
  }

  std::vector<Entry> entries_;
  std::vector<const char*> visited_;  ///< Only ever fetched, never read.
  Py_ssize_t member_count_ = 0;
  nb::list held_;
};

}  // namespace

void bind_outline(nb::module_& module) {
  nb::class_<Outline>(module, "Outline")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle>())
      .def("members", &Outline::members);
}

}  // namespace tilefuse::python
