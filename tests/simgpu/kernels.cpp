// Replaces torch's CUDA kernels with its CPU kernels, run on the same memory in stream order.
// On an idle stream an operator runs at once. Behind a collective it is queued, and the host runs
// ahead.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <set>

#include "simgpu.h"

namespace {
using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

Tensor on_host(const Tensor& t) {
  auto options = at::dtype(t.scalar_type());
  return t.numel() ? at::from_blob(t.data_ptr(), t.sizes(), t.strides(), options)
                   : at::empty(t.sizes(), options);
}
Tensor as_shape(const Tensor& t) {
  return at::empty_strided(t.sizes(), t.strides(), at::dtype(t.scalar_type()).device(at::kMeta));
}

template <class Change>
IValue each_tensor(const IValue& value, Change change) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(each_tensor(item, change));
  return changed;
}
std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (auto& value : values)
    each_tensor(value, [&](const Tensor& t) { return found.emplace_back(t); });
  return found;
}

// A CPU generator that follows from the GPU's, so that seeds and saved states work.
at::Generator next_generator(const IValue& given, at::Device device) {
  at::Generator source =
      given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  auto offset = source.get_offset();
  source.set_offset(offset + 4);
  return at::make_generator<at::CPUGeneratorImpl>(source.current_seed() * 1000003 + offset);
}

Stack arguments_for(at::DeviceType target, const c10::FunctionSchema& schema, const Stack& given,
                    at::Device device) {
  Stack made;
  for (size_t i = 0; i < given.size(); i++) {
    auto type = schema.arguments()[i].type()->cast<c10::OptionalType>();
    if (type && type->getElementType()->kind() == c10::TypeKind::GeneratorType)
      made.push_back(target == at::kCPU ? IValue(next_generator(given[i], device)) : IValue());
    else if (given[i].isDevice())
      made.push_back(at::Device(target));
    else
      made.push_back(each_tensor(given[i], [&](const Tensor& t) {
        return !t.is_cuda()         ? (t.unsafeGetTensorImpl()->is_wrapped_number() ? t : t.clone())
               : target == at::kCPU ? on_host(t)
                                    : as_shape(t);
      }));
  }
  return made;
}

// What the operator returns: its own arguments where it writes in place, else new tensors shaped
// like `results`.
Stack returns_for(const c10::FunctionSchema& schema, const Stack& given, const Stack& results,
                  at::Device device) {
  Stack made;
  for (size_t i = 0; i < schema.returns().size(); i++) {
    if (auto* alias = schema.returns()[i].alias_info()) {
      for (size_t j = 0; j < given.size(); j++)
        if (auto* other = schema.arguments()[j].alias_info(); other && *other == *alias)
          made.push_back(given[j]);
    } else {
      made.push_back(each_tensor(results[i], [&](const Tensor& t) {
        auto options = at::dtype(t.scalar_type()).device(device);
        return t.is_non_overlapping_and_dense() ? at::empty_strided(t.sizes(), t.strides(), options)
                                                : at::empty(t.sizes(), options);
      }));
    }
  }
  return made;
}

void copy_all(const Stack& to, const Stack& from) {
  for (size_t i = 0; i < to.size(); i++) {
    auto targets = tensors_in({to[i]}), sources = tensors_in({from[i]});
    for (size_t j = 0; j < std::min(targets.size(), sources.size()); j++)
      // The CPU's BatchNorm leaves its saved statistics empty in eval mode.
      if (targets[j].numel() && sources[j].numel() &&
          targets[j].data_ptr() != sources[j].data_ptr())
        targets[j].copy_(sources[j].reshape(targets[j].sizes()));
  }
}
Stack all_on_host(Stack values) {
  for (auto& value : values) value = each_tensor(value, on_host);
  return values;
}

// The shapes of the results without the data, or nothing where they depend on it.
std::optional<Stack> shapes(const c10::OperatorHandle& op, const Stack& given, at::Device device) {
  auto& schema = op.schema();
  for (size_t i = 0; i < given.size(); i++)
    if (schema.arguments()[i].is_out() && given[i].isTensor() && !given[i].toTensor().numel())
      return {};
  if (std::ranges::all_of(schema.returns(), [](auto& r) { return r.alias_info(); })) return Stack();
  for (auto& r : schema.returns())
    if (r.type()->str().find("Tensor") == std::string::npos) return {};
  try {
    Stack stack = arguments_for(at::kMeta, schema, given, device);
    op.callBoxed(stack);
    return stack;
  } catch (const std::exception&) {
    return {};
  }
}

void simulate(const c10::OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView plain;
  auto& schema = op.schema();
  Stack given = torch::jit::pop(*stack, schema.arguments().size());
  at::Device device(at::kCUDA, c10::cuda::current_device());
  bool placed = false;
  for (auto& t : tensors_in(given)) {
    if (t.is_cuda() && !std::exchange(placed, true)) device = t.device();
    TORCH_CHECK(!t.is_cuda() || t.device() == device,
                "Expected all tensors to be on the same device");
  }
  auto stream = c10::cuda::getCurrentCUDAStream(device.index());
  Stack work = arguments_for(at::kCPU, schema, given, device), returned;
  bool later = !simgpu::idle(stream) || schema.name() == "aten::_assert_async";
  if (auto shaped = later ? shapes(op, given, device) : std::nullopt) {
    returned = returns_for(schema, given, *shaped, device);
    simgpu::launch(stream, [op, work, targets = all_on_host(returned)]() mutable {
      at::AutoDispatchBelowADInplaceOrView plain;
      op.callBoxed(work);
      copy_all(targets, work);
    });
  } else {
    simgpu::finish(stream);
    Stack before = work;
    op.callBoxed(work);
    for (size_t i = 0; i < given.size(); i++)
      if (schema.arguments()[i].is_out() && given[i].isTensor())
        given[i].toTensor().resize_(before[i].toTensor().sizes());
    returned = returns_for(schema, given, work, device);
    copy_all(all_on_host(returned), work);
  }
  stack->insert(stack->end(), returned.begin(), returned.end());
}

// A copy between host and device waits for the stream, except a non-blocking one to the device.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView plain;
  if (to.is_meta() || !to.numel()) return to;
  auto stream = c10::cuda::getCurrentCUDAStream((from.is_cuda() ? from : to).device().index());
  Tensor source = from.is_cuda() ? on_host(from) : from;
  if (!simgpu::idle(stream) && to.is_cuda() && (from.is_cuda() || non_blocking)) {
    simgpu::launch(stream,
                   [target = on_host(to), source = from.is_cuda() ? source : source.clone()] {
                     target.copy_(source);
                   });
  } else {
    to.is_cuda() && (from.is_cuda() || non_blocking) ? simgpu::finish(stream)
                                                     : stream.synchronize();
    on_host(to).copy_(source);
  }
  return to;
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[maybe_unused]] const bool installed = [] {
  // These launch no kernel, so they work as they are.
  const std::set<std::string> kept{
      "aten::empty",     "aten::empty_strided",        "aten::resize_",
      "aten::set_",      "aten::record_stream",        "aten::_local_scalar_dense",
      "aten::is_set_to", "aten::_efficientzerotensor", "aten::is_pinned"};
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || kept.contains(name.name) ||
        !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA))
      continue;
    if (std::ranges::any_of(op->schema().returns(),
                            [](auto& r) { return r.alias_info() && !r.alias_info()->isWrite(); }))
      continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&simulate>());
  }
  library->impl("aten::copy_", &copy);
  simgpu::current_stream = [] { return c10::cuda::getCurrentCUDAStream().stream(); };
  auto& context = at::globalContext();
  context.setUserEnabledCuDNN(false), context.setSDPUseFlash(false),
      context.setSDPUseMemEfficient(false), context.setSDPUseCuDNN(false);
  return true;
}();
}  // namespace
