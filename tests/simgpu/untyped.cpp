// Calls whose declarations differ between CUDA releases, so this file includes no CUDA header.
#include <dlfcn.h>

namespace {
int not_supported() { return 801; }
}  // namespace
extern "C" {
void* simgpuGraphOf(void* stream, unsigned long long* id);
int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph) {
  void* capture = simgpuGraphOf(stream, id);
  *status = capture != nullptr;
  if (graph) *graph = capture;
  return 0;
}
int cudaStreamGetCaptureInfo_v2(void* stream, int* status, unsigned long long* id, void** graph) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, int* status) {
  void* ours = dlsym(RTLD_DEFAULT, name);
  *function = ours ? ours : reinterpret_cast<void*>(&not_supported);
  if (status) *status = 0;
  return 0;
}
}

// CUPTI would reach into the driver. It answers as on a machine that allows no profiling of the
// GPU.
#define NOT_INITIALIZED(name) \
  extern "C" int name() { return 15; }
NOT_INITIALIZED(cuptiActivityDisable)
NOT_INITIALIZED(cuptiActivityEnable)
NOT_INITIALIZED(cuptiActivityEnableCudaEventDeviceTimestamps)
NOT_INITIALIZED(cuptiActivityEnableDriverApi)
NOT_INITIALIZED(cuptiActivityEnableRuntimeApi)
NOT_INITIALIZED(cuptiActivityFlushAll)
NOT_INITIALIZED(cuptiActivityPopExternalCorrelationId)
NOT_INITIALIZED(cuptiActivityPushExternalCorrelationId)
NOT_INITIALIZED(cuptiActivityRegisterCallbacks)
NOT_INITIALIZED(cuptiActivityRegisterTimestampCallback)
NOT_INITIALIZED(cuptiActivitySetAttribute)
NOT_INITIALIZED(cuptiEnableCallback)
NOT_INITIALIZED(cuptiEnableDomain)
NOT_INITIALIZED(cuptiFinalize)
NOT_INITIALIZED(cuptiGetVersion)
NOT_INITIALIZED(cuptiSubscribe)
NOT_INITIALIZED(cuptiUnsubscribe)
extern "C" int cuptiGetResultString(int, const char** text) {
  *text = "CUPTI_ERROR_NOT_INITIALIZED";
  return 0;
}
