// The Python module of the functions that direct.h makes.
#include "ops/direct.h"

// All in the stable ABI from torch 2.16. Before that one is null, and the module offers no op.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_tensor_from_pyobject(
    void* object, AtenTensorHandle* tensor);
[[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_tensor_to_pyobject(
    AtenTensorHandle tensor, void* type, void** object);
[[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_is_neg(AtenTensorHandle tensor,
                                                                      bool* negated);
}

namespace compresslib::direct {
namespace {

PyObject *tensor_type, *parameter_type, *float32, *float16, *bfloat16, *requires_grad;
PyObject* watchers;  // a tuple of functions, or null until `watch` is called

std::vector<PyMethodDef>& functions() {
  static std::vector<PyMethodDef> all;
  return all;
}

bool find_in_torch() {
  const auto find = [](const char* module_name, const char* name) {
    PyObject* module = PyImport_ImportModule(module_name);
    PyObject* found = module ? PyObject_GetAttrString(module, name) : nullptr;
    Py_XDECREF(module);
    return found;
  };
  return (requires_grad = PyUnicode_InternFromString("requires_grad")) &&
         (tensor_type = find("torch", "Tensor")) &&
         (parameter_type = find("torch.nn", "Parameter")) && (float32 = find("torch", "float32")) &&
         (float16 = find("torch", "float16")) && (bfloat16 = find("torch", "bfloat16"));
}

bool needs_gradient(PyObject* tensor) {
  if (!aoti_torch_grad_mode_is_enabled()) return false;
  PyObject* flag = PyObject_GetAttr(tensor, requires_grad);
  if (!flag) PyErr_Clear();
  Py_XDECREF(flag);
  return flag != Py_False;
}

PyObject* watch(PyObject*, PyObject* questions) {
  Py_XDECREF(watchers);
  watchers = Py_NewRef(questions);
  Py_RETURN_NONE;
}

}  // namespace

bool is_watched() {
  if (!watchers) return true;
  for (Py_ssize_t i = 0; i < Py_SIZE(watchers); ++i) {
    PyObject* answer = PyObject_CallNoArgs(PyTuple_GetItem(watchers, i));
    const bool watched = !answer || PyObject_IsTrue(answer);
    Py_XDECREF(answer);
    if (watched) return PyErr_Clear(), true;
  }
  return false;
}

bool read(PyObject* object, std::optional<Tensor>& tensor) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  AtenTensorHandle handle;
  if ((type != tensor_type && type != parameter_type) || needs_gradient(object) ||
      torch_tensor_from_pyobject(object, &handle))
    return false;
  tensor.emplace(handle);
  int32_t layout;
  bool negated;
  // Torch's lazy zeros have no data.
  return tensor->is_cpu() && !torch_is_neg(handle, &negated) && !negated &&
         !aoti_torch_get_layout(handle, &layout) && layout == aoti_torch_layout_strided() &&
         tensor->scalar_type() != ScalarType::Double && tensor->data_ptr();
}

bool read(PyObject* object, std::optional<std::optional<Tensor>>& tensor) {
  tensor.emplace();
  return object == Py_None || read(object, *tensor);
}

bool read(PyObject* object, std::optional<int64_t>& integer) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow;
  integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

bool read(PyObject* object, std::optional<bool>& flag) {
  flag = object == Py_True;
  return PyBool_Check(object);
}

bool read(PyObject* object, std::optional<ScalarType>& type) {
  if (object == float32) type = ScalarType::Float;
  if (object == float16) type = ScalarType::Half;
  if (object == bfloat16) type = ScalarType::BFloat16;
  return type.has_value();
}

bool read(PyObject* object, std::optional<std::vector<int64_t>>& integers) {
  const bool list = PyList_Check(object);
  if (!list && !PyTuple_Check(object)) return false;
  integers.emplace(Py_SIZE(object));
  for (size_t i = 0; i < integers->size(); ++i) {
    std::optional<int64_t> integer;
    if (!read(list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i), integer)) return false;
    (*integers)[i] = *integer;
  }
  return true;
}

PyObject* wrap(const Tensor& tensor) {
  void* object;
  if (torch_tensor_to_pyobject(tensor.get(), nullptr, &object)) return PyErr_NoMemory();
  return static_cast<PyObject*>(object);
}

void add(const char* name, Function function) {
  functions().push_back(
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL});
}

PyMODINIT_FUNC PyInit_direct() {
  if (!find_in_torch()) return nullptr;
  if (!torch_tensor_from_pyobject || !torch_tensor_to_pyobject || !torch_is_neg)
    functions().clear();
  functions().push_back({"watch", watch, METH_VARARGS});
  functions().push_back({});
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "direct", nullptr, -1, functions().data()};
  return PyModule_Create(&module);
}

}  // namespace compresslib::direct
