// Exposes the operators through tvm-ffi. Arguments and schemas both come from each operator's description.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <type_traits>

#include "csakit/attend.h"
#include "csakit/compress.h"
#include "csakit/compress_blocks.h"
#include "csakit/compress_tokens.h"
#include "csakit/moe.h"
#include "csakit/select.h"
#include "csakit/step.h"
#include "csakit/token.h"

namespace csakit {
namespace {

namespace ffi = tvm::ffi;
using description::DTypes;
using description::Rules;
using description::Shape;

DType dtype_of(DLDataType type) {
  const auto is = [type](int code, int bits) { return type.code == code && type.bits == bits && type.lanes == 1; };
  if (is(kDLFloat, 32)) return DType::kF32;
  if (is(kDLBfloat, 16)) return DType::kBf16;
  if (is(kDLFloat, 16)) return DType::kF16;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kE4m3;
  if (is(kDLUInt, 8)) return DType::kU8;
  if (is(kDLInt, 32)) return DType::kI32;
  return is(kDLInt, 64) ? DType::kI64 : DType::kOther;
}

Tensor view_of(const DLTensor& source) {
  const DLDeviceType kind = source.device.device_type;
  if (kind != kDLCPU && kind != kDLCUDAHost && kind != kDLCUDA) throw ValueError("csakit runs on CPUs and CUDA GPUs");
  Tensor tensor{.data = static_cast<char*>(source.data) + source.byte_offset,
                .dtype = dtype_of(source.dtype),
                .device = {kind == kDLCUDA ? source.device.device_id : -1},
                .dims = source.ndim};
  int64_t dense_stride = 1;
  for (int i = std::min(source.ndim, Tensor::kMaxDims) - 1; i >= 0; --i) {
    tensor.shape[i] = source.shape[i];
    // A dimension of size 1 may have any stride. Give it a dense one, so that it passes every check of strides.
    tensor.strides[i] = source.strides != nullptr && source.shape[i] > 1 ? source.strides[i] : dense_stride;
    dense_stride *= source.shape[i];
  }
  return tensor;
}

/// Fills an operator from positional arguments. Those left off the end keep their defaults.
class Reader : public description::Visitor<Reader> {
 public:
  Reader(const char* op, ffi::PackedArgs args) : op_(op), args_(args) {}

  /// The device of the first tensor.
  [[nodiscard]] Device device() const { return device_.value_or(Device{}); }

  void tensor(const char* /*name*/, Tensor& tensor, DTypes /*types*/, Shape /*shape*/, Rules /*rules*/) {
    if (next_ == args_.size()) return;
    const ffi::AnyView value = args_[next_++];
    if (value == nullptr) return;
    tensor = view_of(*value.cast<DLTensor*>());
    if (!device_) device_ = tensor.device;
  }

  template <class T>
  void scalar(const char* name, T& value) {
    if (next_ == args_.size()) return;
    if constexpr (std::is_enum_v<T>) {
      value = named<T>(name, args_[next_++].cast<ffi::String>());
    } else {
      value = args_[next_++].cast<T>();
    }
  }

  template <class Group>
  void group(const char* /*prefix*/, Group& group) {
    Group::describe(group, *this);
  }

 private:
  template <class Enum>
  Enum named(const char* argument, const ffi::String& text) const {
    const std::string_view word(text.data(), text.size());
    constexpr auto kNames = names_of(Enum{});
    const auto found = std::ranges::find(kNames, word);
    if (found != kNames.end()) return static_cast<Enum>(found - kNames.begin());
    std::ostringstream message;
    message << op_ << ": " << argument << " must be one of ";
    for (const std::string_view name : kNames) message << name << ", ";
    message << "but is '" << word << "'";
    throw ValueError(message.str());
  }

  const char* op_;
  ffi::PackedArgs args_;
  int next_ = 0;
  std::optional<Device> device_;
};

/// Writes an operator's arguments in torch's schema language. Every argument has a default.
class SchemaWriter : public description::Visitor<SchemaWriter> {
 public:
  template <class Op>
  static std::string of() {
    const Op defaults;
    SchemaWriter writer;
    Op::describe(defaults, writer);
    return std::string(Op::kName) + "(" + writer.text_.str().substr(2) + ") -> ()";
  }

  void tensor(const char* name, const In& /*tensor*/, DTypes /*types*/, Shape /*shape*/, Rules /*rules*/) {
    begin("Tensor?", name) << "None";
  }
  void tensor(const char* name, const Out& /*tensor*/, DTypes /*types*/, Shape /*shape*/, Rules /*rules*/) {
    begin("Tensor(a" + std::to_string(outputs_++) + "!)?", name) << "None";
  }

  void scalar(const char* name, bool value) { begin("bool", name) << (value ? "True" : "False"); }
  void scalar(const char* name, int64_t value) { begin("SymInt", name) << value; }
  void scalar(const char* name, double value) { begin("float", name) << std::scientific << value; }
  template <class Enum>
    requires std::is_enum_v<Enum>
  void scalar(const char* name, Enum value) {
    begin("str", name) << std::quoted(names_of(value).at(static_cast<size_t>(value)));
  }

  template <class Group>
  void group(const char* prefix, const Group& group) {
    prefix_ = std::string(prefix) + "_";
    Group::describe(group, *this);
    prefix_.clear();
  }

 private:
  std::ostream& begin(const std::string& type, const char* name) {
    return text_ << ", " << type << " " << prefix_ << name << "=";
  }

  std::ostringstream text_;
  std::string prefix_;
  int outputs_ = 0;
};

/// Gives the library's errors their Python classes.
auto translated(const auto& body) {
  try {
    return body();
  } catch (const ValueError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const TypeError& error) {
    throw ffi::Error("TypeError", error.what(), "");
  } catch (const std::runtime_error& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  }
}

template <class Op>
Out* workspace_of(Op& op) {
  if constexpr (requires { op.workspace; }) return &op.workspace;
  if constexpr (requires { op.compress.workspace; }) return &op.compress.workspace;
  return nullptr;
}

template <class Op>
Context read_call(Op& op, int threads, ffi::PackedArgs args) {
  Reader reader(Op::kName, args);
  Op::describe(op, reader);
  const Device device = reader.device();
  return Context::on(device, threads, device.is_cuda() ? TVMFFIEnvGetStream(kDLCUDA, device.cuda) : nullptr);
}

template <class Op>
concept UsesWorkspace = requires(const Op& op, const Context& context) { workspace_bytes(op, context); };

/// Whether the operator keeps counters in its workspace, which must then start as zeros.
template <class Op>
concept Counts = std::is_same_v<Op, Compress> || std::is_same_v<Op, DecodeStep>;

/// Bytes from the caller's allocator, if it has lent one and that has them.
std::optional<ffi::Tensor> borrow(int64_t bytes, Device device) {
  if (TVMFFIEnvGetDLPackManagedTensorAllocator() == nullptr) return {};
  const DLDevice place = device.is_cuda() ? DLDevice{kDLCUDA, device.cuda} : DLDevice{kDLCPU, 0};
  try {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {bytes}, {kDLUInt, 8, 1}, place);
  } catch (const ffi::Error&) {
    return {};  // The caller tries for itself, and so gets its framework's own error.
  }
}

/// Takes the thread count, a spare workspace or None, and then the operator's arguments. Returns 0 once the operator
/// has run. If it wants a workspace, has neither and cannot borrow one, it does not run and returns the size.
template <class Op>
int64_t call(ffi::PackedArgs args) {
  Op op;
  const Context context = read_call(op, args[0].cast<int>(), args.Slice(2));
  std::optional<ffi::Tensor> borrowed;
  if constexpr (UsesWorkspace<Op>) {
    Out& workspace = *workspace_of(op);
    if (args[1] != nullptr) workspace = view_of(*args[1].cast<DLTensor*>());
    if (const int64_t bytes = workspace ? 0 : workspace_bytes(op, context); bytes > 0) {
      if constexpr (!Counts<Op>) borrowed = borrow(bytes, context.device);
      if (!borrowed) return bytes;
      workspace = view_of(*borrowed->GetDLTensorPtr());
    }
  }
  run(op, context);
  return 0;
}

/// Takes the thread count and the operator's arguments. Returns the workspace that it wants, and runs nothing.
template <class Op>
int64_t measure([[maybe_unused]] ffi::PackedArgs args) {
  if constexpr (UsesWorkspace<Op>) {
    Op op;
    const Context context = read_call(op, args[0].cast<int>(), args.Slice(1));
    return workspace_bytes(op, context);
  }
  return 0;
}

ffi::Function exported(int64_t (*body)(ffi::PackedArgs)) {
  return ffi::Function::FromPacked(
      [body](ffi::PackedArgs args, ffi::Any* result) { *result = translated([&] { return body(args); }); });
}

template <class Op>
ffi::Array<ffi::Any> entry() {
  return {ffi::String(SchemaWriter::of<Op>()), exported(call<Op>), exported(measure<Op>)};
}

/// Each operator's schema, `call` and `measure`.
ffi::Array<ffi::Any> operators() {
  return {entry<Plan>(),          entry<Compress>(),       entry<PrepareQueries>(), entry<IndexScores>(),
          entry<Topk>(),          entry<IndexTopk>(),      entry<DecodeStep>(),     entry<SparseAttention>(),
          entry<FinishEntries>(), entry<ScheduleScores>(), entry<PlanTopk>(),       entry<Rope>(),
          entry<NormRope>(),      entry<StoreEntries>(),   entry<LoadEntries>(),    entry<CopyEntries>(),
          entry<HashRoute>(),     entry<MaskRoutes>(),     entry<Swiglu>(),         entry<PrepareDispatch>(),
          entry<AddressTokens>(), entry<PageTokens>(),     entry<FinishTokens>(),   entry<CompressBlocks>()};
}

ffi::String name_of(Backend backend) { return std::string(names_of(backend).at(static_cast<size_t>(backend))); }

/// The path that calls take on a CUDA device, or on the CPU for -1.
ffi::String chosen_backend(int cuda) {
  return translated([cuda] { return name_of(Context::on(Device{cuda}).backend); });
}

ffi::Array<ffi::String> supported_backends(int cuda) {
  ffi::Array<ffi::String> names;
  for (size_t i = 0; i < names_of(Backend{}).size(); ++i) {
    if (supports(Device{cuda}, static_cast<Backend>(i))) names.push_back(name_of(static_cast<Backend>(i)));
  }
  return names;
}

int64_t counter_bytes() { return kCounterBytes; }

}  // namespace
}  // namespace csakit

TVM_FFI_DLL_EXPORT_TYPED_FUNC(operators, csakit::operators)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(chosen_backend, csakit::chosen_backend)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(supported_backends, csakit::supported_backends)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(counter_bytes, csakit::counter_bytes)
