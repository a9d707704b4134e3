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
