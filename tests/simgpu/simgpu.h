// What the parts of the simulated GPU share.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

namespace simgpu {
// Queues work on a stream and returns, as a kernel launch does. An exception in it is a sticky
// error.
void launch(cudaStream_t stream, std::function<void()> work);
bool idle(cudaStream_t stream);
bool capturing(cudaStream_t stream);  // into a CUDA graph, which then keeps the work
// A wait that only the simulation needs, and so is not counted among the host's.
void finish(cudaStream_t stream);
void drain(int device);
int physical_device();                    // the current one, as the machine numbers it
extern cudaStream_t (*current_stream)();  // torch's, set by the kernels
}  // namespace simgpu
