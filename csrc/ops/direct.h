// Offers an op to Python as a plain function, which is called in half the time that the dispatcher
// takes. compresslib/ops/_direct.py says when it may be.
#pragma once

#include "ops/backend.h"

#ifdef COMPRESSLIB_DIRECT

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

namespace compresslib::direct {

// Each is false for an object that takes the long way, such as a subclass of Tensor or a tensor
// that needs a gradient.
bool read(PyObject*, std::optional<Tensor>&);
bool read(PyObject*, std::optional<std::optional<Tensor>>&);
bool read(PyObject*, std::optional<int64_t>&);
bool read(PyObject*, std::optional<bool>&);
bool read(PyObject*, std::optional<ScalarType>&);
bool read(PyObject*, std::optional<std::vector<int64_t>>&);

// Whether the dispatcher has something to do or someone to tell.
bool is_watched();

PyObject* wrap(const Tensor&);

using Function = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
void add(const char* name, Function);

// Gives None if it cannot serve, or if the op throws.
template <class... Parameters>
PyObject* call(Tensor (*op)(Parameters...), PyObject* const* objects, Py_ssize_t count) {
  std::optional<Tensor> output;
  const auto run = [&](auto&&... arguments) {
    if (count != sizeof...(arguments) || is_watched() || !(read(*objects++, arguments) && ...))
      return;
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> unlocked(PyEval_SaveThread(),
                                                                            PyEval_RestoreThread);
    // Copies, since letting go of a tensor that Python also holds takes the lock again.
    output = op(*arguments...);
  };
  try {
    run(std::optional<Parameters>{}...);
  } catch (const std::exception&) {
  }
  if (output) return wrap(*output);
  Py_RETURN_NONE;
}

template <auto Op>
void offer(const char* name) {
  add(name, [](PyObject*, PyObject* const* objects, Py_ssize_t count) {
    return call(Op, objects, count);
  });
}

}  // namespace compresslib::direct

#else

namespace compresslib::direct {

template <auto Op>
void offer(const char*) {}

}  // namespace compresslib::direct

#endif
