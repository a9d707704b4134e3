// Enough of NVML to count the devices without starting the driver.
#include <cstdlib>

namespace {
constexpr int NOT_SUPPORTED = 3;
}
extern "C" {
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) {
  const char* text = getenv("SIMGPU_COUNT");
  *count = text ? atoi(text) : 4;
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned, void**) { return NOT_SUPPORTED; }
int nvmlDeviceGetHandleByUUID(const char*, void**) { return NOT_SUPPORTED; }

// torch wants these to word an out-of-memory error.
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2() { return NOT_SUPPORTED; }
}
