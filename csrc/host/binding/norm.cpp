// The two passes of the norms, for contiguous fp32 and 16-bit tensors on the CPU or the current
// GPU. Filling their structs in Python takes as long as all of PyTorch's own small LayerNorm.
#include "apex/norm.h"

#include <algorithm>

#include "binding.h"

namespace apex::binding {
namespace {

// An entry point of libapex-cpu and of libapex, each looked up at its first use.
template <class Function>
struct Entry {
  const char* name;
  Function* functions[2] = {};

  Function* on(int32_t device) {
    Function*& function = functions[device != kCpu];
    if (function) return function;
    const Owned key(PyUnicode_InternFromString(name));
    const Owned address =
        key ? call(torch.entry_point, key.get(), device == kCpu ? &_Py_FalseStruct : kTrue)
            : nullptr;
    return function =
               address ? reinterpret_cast<Function*>(PyLong_AsVoidPtr(address.get())) : nullptr;
  }
};

// False for anything but a bool.
bool take_flag(PyObject* object, int32_t& flag) {
  return (flag = object == kTrue) || object == &_Py_FalseStruct;
}

constexpr int64_t kMostDims = 8;

// The operands of one call. A method that returns false or null declines it.
class Pass {
 public:
  ApexNorm norm{};
  Tensor x;

  bool begin(PyObject* input, PyObject* shape, PyObject* weight, PyObject* bias, PyObject* eps,
             PyObject* rms) {
    if (!is_unwatched() || !find_queue(input) || eps->type != &PyFloat_Type ||
        !take_flag(rms, norm.rms))
      return false;
    const Items sizes(shape);
    if (!x.read(handle_of(input)) || !suits(x) || x.count == 0 || x.dim > kMostDims) return false;
    if ((dims_ = sizes.size()) < 1 || dims_ > x.dim) return false;
    norm.cols = 1;
    for (int64_t axis = 0; axis < dims_; ++axis) {
      const int64_t size = x.sizes[x.dim - dims_ + axis];
      if (integer(sizes[axis]) != size) return false;
      norm.cols *= size;
    }
    norm.rows = x.count / norm.cols;
    norm.eps = PyFloat_AsDouble(eps);
    return (weight == kNone || take(weight, dims_, norm.weight)) &&
           (bias == kNone || take(bias, dims_, norm.bias));
  }

  // Takes a tensor that has the input's last `dims` sizes.
  bool take(PyObject* object, int64_t dims, ApexArray& array) const {
    Tensor tensor;
    if (!tensor.read(handle_of(object)) || !suits(tensor) || tensor.dim != dims) return false;
    array = tensor.array;
    return std::equal(tensor.sizes, tensor.sizes + dims, x.sizes + x.dim - dims);
  }

  // Takes `count` statistics, one after the other.
  bool take_statistics(PyObject* object, int64_t count, void*& data) const {
    Tensor tensor;
    if (!tensor.read(handle_of(object)) || !suits(tensor)) return false;
    data = tensor.array.data;
    return tensor.array.dtype == APEX_F32 && tensor.dim == 1 && tensor.count == count * norm.rows;
  }

  // Both add the new tensor to `results`. The first gives it the input's last `dims` sizes.
  bool allocate(int64_t dims, int32_t dtype, PyObject* results, ApexArray& array) const {
    array.dtype = dtype;
    return allocate(dims, x.sizes + x.dim - dims, dtype, results, array.data);
  }

  bool allocate_floats(int64_t count, PyObject* results, void*& data) const {
    return allocate(1, &count, APEX_F32, results, data);
  }

  int64_t normalized_dims() const { return dims_; }

  // After a failure the base path tries the same, and reports it.
  template <class Function, class... Arguments>
  bool run(Entry<Function>& entry, Arguments... arguments) const {
    Function* function = entry.on(x.device);
    if (!function) return false;
    void* thread = PyEval_SaveThread();
    const int32_t status = function(queue_, &norm, arguments...);
    PyEval_RestoreThread(thread);
    return status == 0;
  }

 private:
  bool suits(const Tensor& tensor) const {
    return tensor.contiguous && tensor.array.dtype != APEX_F64 && tensor.device == x.device;
  }

  bool allocate(int64_t dim, const int64_t* sizes, int32_t dtype, PyObject* results,
                void*& data) const {
    int64_t strides[kMostDims];
    for (int64_t axis = dim, stride = 1; axis-- > 0; stride *= sizes[axis]) strides[axis] = stride;
    const int32_t type = x.device == kCpu ? torch.cpu : torch.gpu;
    Handle handle;
    if (torch.empty_strided(dim, sizes, strides, torch.dtypes[dtype], type, x.device, &handle)) {
      return false;
    }
    const Owned object(torch.data_ptr(handle, &data) ? nullptr : torch.wrap(handle));
    torch.delete_handle(handle);
    return object && PyList_Append(results, object.get()) == 0;
  }

  bool find_queue(PyObject* input) {
    if (!x.read_kind(handle_of(input))) return false;
    if (x.device == kCpu) {
      queue_ = {int32_t(integer(call(torch.thread_count).get())), torch.parallel};
      return queue_.device > 0;
    }
    const Owned current = call(torch.current_gpu);
    const Owned stream =
        integer(current.get()) == x.device ? call(torch.stream, current.get()) : nullptr;
    if (stream) queue_ = {x.device, PyLong_AsVoidPtr(stream.get())};
    return bool(stream);
  }

  int64_t dims_;
  ApexQueue queue_;
};

}  // namespace

PyObject* norm_forward(PyObject* const* arguments) {
  static Entry<decltype(apex_norm_forward)> entry{"apex_norm_forward"};
  enum { kX, kShape, kWeight, kBias, kEps, kRms, kDtype, kStatistics };
  PyObject* const* a = arguments;
  Pass pass;
  if (a[kDtype] != kNone || !pass.begin(a[kX], a[kShape], a[kWeight], a[kBias], a[kEps], a[kRms])) {
    return declined();
  }
  ApexNorm& norm = pass.norm;
  Owned results(PyList_New(0));
  ApexArray y;
  if (!results || !pass.allocate(pass.x.dim, pass.x.array.dtype, results.get(), y)) {
    return declined();
  }
  const int64_t tensors = integer(a[kStatistics]);
  if (!norm.rms && tensors > 0) {
    const int64_t count = tensors == 1 ? 2 * norm.rows : norm.rows;
    if (!pass.allocate_floats(count, results.get(), norm.mean)) return declined();
    if (tensors == 1) norm.invvar = static_cast<float*>(norm.mean) + norm.rows;
  }
  if (tensors > 0 && !norm.invvar && !pass.allocate_floats(norm.rows, results.get(), norm.invvar)) {
    return declined();
  }
  return pass.run(entry, pass.x.array, y) ? results.release() : declined();
}

PyObject* norm_backward(PyObject* const* arguments) {
  static Entry<decltype(apex_norm_backward)> entry{"apex_norm_backward"};
  enum {
    kDy,
    kMean,
    kInvvar,
    kSaved,
    kShape,
    kWeight,
    kBias,
    kEps,
    kRms,
    kFromOutput,
    kParameters
  };
  PyObject* const* a = arguments;
  Pass pass;
  ApexNorm& norm = pass.norm;
  ApexNormGradients arrays{};
  int32_t parameters;
  if (!take_flag(a[kFromOutput], arrays.from_output) || !take_flag(a[kParameters], parameters) ||
      !pass.begin(a[kSaved], a[kShape], a[kWeight], a[kBias], a[kEps], a[kRms]) ||
      !pass.take(a[kDy], pass.x.dim, arrays.dy)) {
    return declined();
  }
  if (!norm.rms && a[kMean] == a[kInvvar]) {
    if (!pass.take_statistics(a[kMean], 2, norm.mean)) return declined();
    norm.invvar = static_cast<float*>(norm.mean) + norm.rows;
  } else if (!pass.take_statistics(a[kInvvar], 1, norm.invvar) ||
             (!norm.rms && !arrays.from_output && !pass.take_statistics(a[kMean], 1, norm.mean))) {
    return declined();
  }
  arrays.saved = pass.x.array;
  // As in apex/_ops/norm.py.
  if (!norm.bias.data || norm.bias.dtype == arrays.saved.dtype) norm.eps = 0;
  Owned results(PyList_New(0));
  const auto allocate_for = [&](ApexArray parameter, ApexArray& gradient) {
    return !parameter.data || !parameters ||
           pass.allocate(pass.normalized_dims(), parameter.dtype, results.get(), gradient);
  };
  ApexWorkspace workspace{};
  if (!results || !pass.allocate(pass.x.dim, arrays.saved.dtype, results.get(), arrays.dx) ||
      !allocate_for(norm.weight, arrays.dweight) || !allocate_for(norm.bias, arrays.dbias) ||
      !pass.run(entry, &arrays, &workspace)) {
    return declined();
  }
  if (workspace.bytes == 0) return results.release();
  const Owned scratch(PyList_New(0));
  const bool done =
      scratch && pass.allocate_floats((workspace.bytes + 3) / 4, scratch.get(), workspace.data) &&
      pass.run(entry, &arrays, &workspace);
  return done ? results.release() : declined();
}

}  // namespace apex::binding
