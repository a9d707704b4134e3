// The CUDA runtime calls that torch makes. Device memory is host memory, and a stream is a thread.
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "simgpu.h"

namespace {
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
constexpr size_t LAUNCH_QUEUE = 1024;  // A launch blocks once this many are pending, as on a GPU.
constexpr int MAX_DEVICES = 64;

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

std::atomic<cudaError_t> sticky{cudaSuccess};
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current = 0;
cudaError_t fail(cudaError_t error) { return last_error = error; }

std::atomic<long> host_waits{0};

// A graph is the work that was launched during its capture, which a replay launches again.
struct Graph {
  unsigned long long id;
  std::vector<std::function<void()>> work;
};

struct Stream {
  int device;
  std::atomic<Graph*> capture{nullptr};
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;  // The front stays until it has run.
  uint64_t queued = 0, done = 0;

  void push(std::function<void()> work) {
    if (Graph* graph = capture) return graph->work.push_back(std::move(work));
    Lock lock(mutex);
    changed.wait(lock, [&] { return queue.size() < LAUNCH_QUEUE; });
    queue.push_back(std::move(work));
    if (queued++ == 0) {
      std::thread thread([this] { serve(); });
      pthread_setname_np(thread.native_handle(), "simgpu-stream");  // Tests of leaks skip these.
      thread.detach();
    }
    changed.notify_all();
  }
  void serve() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (Lock lock(mutex);;) {
      changed.wait(lock, [&] { return !queue.empty(); });
      auto work = std::move(queue.front());
      lock.unlock();
      try {
        if (!sticky) work();  // A poisoned device runs nothing more.
      } catch (const std::exception& error) {
        fprintf(stderr, "simgpu: device-side assert: %.200s\n", error.what());
        sticky = cudaErrorAssert;
      }
      work = nullptr;
      lock.lock();
      queue.pop_front(), done++;
      changed.notify_all();
    }
  }
  uint64_t position() {
    Lock lock(mutex);
    return queued;
  }
  bool reached(uint64_t mark) {
    Lock lock(mutex);
    return done >= mark;
  }
  void wait(uint64_t mark) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return done >= mark; });
  }
};

struct Event {
  Stream* stream = nullptr;
  uint64_t mark = 0;
  std::shared_ptr<Clock::time_point> time;
  bool timed;
  Graph* capture = nullptr;  // A stream that waits for this event joins that capture.
};

struct Block {
  size_t size;
  int device;
};  // Device -1 is pinned host memory.

struct Driver {
  pid_t owner = getpid();
  int count = visible_devices();
  std::string visible = getenv("CUDA_VISIBLE_DEVICES") ?: "";
  size_t capacity = setting("SIMGPU_MEMORY_MB", 4096) << 20;
  size_t used[MAX_DEVICES] = {};
  bool has_context[MAX_DEVICES] = {};
  std::mutex mutex;
  std::vector<Stream*> streams;
  std::map<const char*, Block> blocks;

  Driver() {
    for (int i = 0; i < count; i++) streams.push_back(new Stream{i});
  }
  static int visible_devices() {
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return setting("SIMGPU_COUNT", 4);
    return *list && *list != '-' ? 1 + std::count(list, list + strlen(list), ',') : 0;
  }
};
Driver& driver() {
  static Driver* one = new Driver;
  return *one;
}

// A process that forks after its first CUDA call leaves children that can make none.
cudaError_t health() {
  if (driver().owner != getpid()) return fail(cudaErrorInitializationError);
  return sticky ? fail(sticky) : cudaSuccess;
}
#define ALIVE \
  if (auto error = health()) return error
#define IN_CONTEXT \
  ALIVE;           \
  driver().has_context[current] = true

Stream& stream_of(cudaStream_t handle) {
  if (reinterpret_cast<uintptr_t>(handle) > 2) return *reinterpret_cast<Stream*>(handle);
  Lock lock(driver().mutex);
  return *driver().streams[current];
}
Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

const Block* block_of(const void* pointer) {
  Lock lock(driver().mutex);
  auto address = static_cast<const char*>(pointer);
  auto next = driver().blocks.upper_bound(address);
  if (next == driver().blocks.begin()) return nullptr;
  --next;
  return address < next->first + next->second.size ? &next->second : nullptr;
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  Lock lock(driver().mutex);
  if (device >= 0 && driver().used[device] + size > driver().capacity)
    return fail(cudaErrorMemoryAllocation);
  if (posix_memalign(pointer, 512, size)) return fail(cudaErrorMemoryAllocation);
  if (device >= 0) driver().used[device] += size;
  driver().blocks[static_cast<char*>(*pointer)] = {size, device};
  return cudaSuccess;
}

// Kernels are replaced once torch is in the process, before its first one runs.
void load_kernels() {
  static std::atomic<bool> loaded;
  if (loaded || !dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) || loaded.exchange(true))
    return;
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&load_kernels), &self);
  std::string path = self.dli_fname;
  if (dlopen((path.substr(0, path.rfind('/')) + "/kernels.so").c_str(), RTLD_NOW)) return;
  fprintf(stderr, "simgpu: %s\n", dlerror());
  abort();
}
}  // namespace

void simgpu::launch(cudaStream_t stream, std::function<void()> work) {
  stream_of(stream).push(std::move(work));
}
bool simgpu::idle(cudaStream_t handle) {
  auto& stream = stream_of(handle);
  return !stream.capture && stream.reached(stream.position());
}
void simgpu::finish(cudaStream_t handle) {
  auto& stream = stream_of(handle);
  stream.wait(stream.position());
  if (sticky) throw std::runtime_error("CUDA error: device-side assert triggered");
}
bool simgpu::capturing(cudaStream_t handle) { return stream_of(handle).capture; }
int simgpu::physical_device() {
  const char* list = driver().visible.c_str();
  for (int i = 0; *list && i < current; i++) list = strchr(list, ',') + 1;
  return *list ? atoi(list) : current;
}
void simgpu::drain(int device) {
  Lock lock(driver().mutex);
  auto streams = driver().streams;
  lock.unlock();
  for (auto* stream : streams)
    if (stream->device == device) stream->wait(stream->position());
}
cudaStream_t (*simgpu::current_stream)();

namespace at::cuda {  // torch.cuda._sleep, on a clock of 1 GHz
void sleep(int64_t cycles) {
  simgpu::launch(simgpu::current_stream(),
                 [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
}
}  // namespace at::cuda

extern "C" {
// For tests: how often the host has waited for the device, or asked whether a stream is idle.
long simgpuHostWaits() { return host_waits; }

cudaError_t cudaGetLastError() {
  auto error = last_error;
  last_error = cudaSuccess;
  return sticky ? sticky.load() : error;
}
cudaError_t cudaPeekAtLastError() { return sticky ? sticky.load() : last_error; }
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (driver().owner != getpid()) return fail(cudaErrorInitializationError);
  if (!(*count = driver().count)) return fail(cudaErrorNoDevice);
  load_kernels();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  if (driver().owner != getpid()) return fail(cudaErrorInitializationError);
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (driver().owner != getpid()) return fail(cudaErrorInitializationError);
  if (device < 0 || device >= driver().count) return fail(cudaErrorInvalidDevice);
  driver().has_context[current = device] = true;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "Simulated GPU");
  p->major = 8, p->totalGlobalMem = driver().capacity, p->multiProcessorCount = 8, p->warpSize = 32;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048,
  p->pciBusID = p->uuid.bytes[15] = device;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  IN_CONTEXT;
  host_waits++;
  simgpu::drain(current);
  return health();
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  IN_CONTEXT;
  return allocate(pointer, size, current);
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  IN_CONTEXT;
  return allocate(pointer, size, -1);
}
cudaError_t cudaFree(void* pointer) {  // Waits for the whole device, as on a GPU.
  IN_CONTEXT;
  if (!pointer) return cudaSuccess;
  if (auto error = cudaDeviceSynchronize()) return error;
  Lock lock(driver().mutex);
  auto block = driver().blocks.extract(static_cast<char*>(pointer)).mapped();
  if (block.device >= 0) driver().used[block.device] -= block.size;
  free(pointer);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  IN_CONTEXT;
  *total = driver().capacity, *unused = *total - driver().used[current];
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (auto* block = block_of(pointer)) {
    attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->device, 0);
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  IN_CONTEXT;
  simgpu::launch(stream, [=] { memmove(to, from, size); });
  return block_of(to) && block_of(from) ? cudaSuccess
                                        : cudaStreamSynchronize(stream);  // Pageable memory waits.
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  IN_CONTEXT;
  simgpu::launch(stream, [=] { memset(to, value, size); });
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  IN_CONTEXT;
  Lock lock(driver().mutex);
  *handle = reinterpret_cast<cudaStream_t>(driver().streams.emplace_back(new Stream{current}));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned) {
  return cudaStreamCreateWithPriority(handle, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  return cudaStreamCreateWithPriority(handle, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ALIVE;
  host_waits++;
  return simgpu::idle(stream) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  IN_CONTEXT;
  auto& stream = stream_of(handle);
  if (stream.capture) return fail(cudaErrorStreamCaptureUnsupported);
  host_waits++;
  stream.wait(stream.position());
  return health();
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  ALIVE;
  Event event = event_of(handle);
  if (event.capture && event.stream->capture == event.capture)
    stream_of(stream).capture = event.capture;
  else if (event.stream && !event.stream->reached(event.mark))
    simgpu::launch(stream, [=] { event.stream->wait(event.mark); });
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
  ALIVE;
  simgpu::launch(stream, [=] { call(data); });
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = simgpu::capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
void* simgpuGraphOf(cudaStream_t stream, unsigned long long* id) {
  Graph* graph = stream_of(stream).capture;
  if (graph && id) *id = graph->id;
  return graph;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static std::atomic<unsigned long long> captures{0};
  stream_of(stream).capture = new Graph{++captures};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* made) {
  Graph* graph = stream_of(handle).capture;
  Lock lock(driver().mutex);
  for (auto* stream : driver().streams)
    if (stream->capture == graph) stream->capture = nullptr;
  *made = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->work.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  *made = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ALIVE;
  for (auto& work : reinterpret_cast<Graph*>(graph)->work) simgpu::launch(stream, work);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}
// What torch ties to a graph's life is kept for good.
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, cudaHostFn_t, unsigned, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  IN_CONTEXT;
  *handle = reinterpret_cast<cudaEvent_t>(new Event{.timed = !(flags & cudaEventDisableTiming)});
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  ALIVE;
  auto& event = event_of(handle);
  if (event.timed) {
    event.time = std::make_shared<Clock::time_point>();
    simgpu::launch(stream, [time = event.time] { *time = Clock::now(); });
  }
  event.stream = &stream_of(stream), event.mark = event.stream->position();
  event.capture = event.stream->capture;
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  ALIVE;
  auto& event = event_of(handle);
  return !event.stream || event.stream->reached(event.mark) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  ALIVE;
  host_waits++;
  if (Event event = event_of(handle); event.stream) event.stream->wait(event.mark);
  return health();
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return fail(cudaErrorNotReady);
  *ms =
      std::chrono::duration<float, std::milli>(*event_of(end).time - *event_of(start).time).count();
  return cudaSuccess;
}

// A real kernel would do nothing here, so it fails instead.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNoKernelImageForDevice);
}
cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNoKernelImageForDevice); }

// The driver's calls. This library is named libcuda.so.1, so torch finds them here.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0, *active = driver().has_context[device];
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = driver().has_context[current] ? &driver() : nullptr;
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context, int device) {
  driver().has_context[device] = true, *context = &driver();
  return 0;
}
int cuCtxSetCurrent(void*) { return 0; }
}
