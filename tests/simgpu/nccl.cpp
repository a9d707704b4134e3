// NCCL's calls over TCP, with its timing: a collective is queued on a stream, spins until its peers
// arrive, and after an abort ends with garbage while the stream goes on.
#include <netdb.h>
#include <netinet/tcp.h>
#include <nccl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "simgpu.h"

namespace {
enum Channel { SETUP, COLLECTIVE, POINT, CHANNELS };
using Bytes = std::vector<char>;
using Address = sockaddr_in;
struct Transfer {
  int socket;
  char* data;
  size_t size;
  bool sending;
};
struct Hello {
  int rank, value;
  Address address;
  size_t gpu;
};
std::atomic<int> network_faults{0};
thread_local std::string last_error;
}  // namespace

struct ncclComm {
  int rank, size;
  bool blocking = true;
  std::vector<std::array<int, CHANNELS>> sockets;
  std::vector<std::array<bool, 2>> linked;  // For each peer: to receive, to send.
  bool collectives_linked = getenv("NCCL_RUNTIME_CONNECT") && !atoi(getenv("NCCL_RUNTIME_CONNECT"));
  int device = [] {
    int now = 0;
    return cudaGetDevice(&now), now;
  }();
  std::atomic<bool> aborted{false}, revoked{false};
  // Apart, as in NCCL, so that a call that returns cannot hide its own kernel's error.
  std::atomic<ncclResult_t> state{ncclSuccess}, network_state{ncclSuccess};
  std::atomic<uint64_t> issued{0}, finished{0};
  std::atomic<int> host_calls{0};
  int faults_before = network_faults;
  std::shared_ptr<int> graphs =
      std::make_shared<int>();  // Each one that has captured it has a share.
};

namespace {
template <class Ready>
bool spin(ncclComm* comm, Ready ready) {
  while (!ready()) {
    if (comm && comm->aborted) return false;
    usleep(500);
  }
  return true;
}

// Moves all the bytes, in order on each socket. A peer that has gone looks like one that is late.
bool exchange(ncclComm* comm, std::vector<Transfer> all) {
  for (;;) {
    std::erase_if(all, [](auto& t) { return t.size == 0; });
    if (comm && comm->aborted) return false;
    if (all.empty()) return true;
    std::vector<pollfd> busy;
    for (auto& t : all) {
      pollfd wanted{t.socket, short(t.sending ? POLLOUT : POLLIN)};
      if (std::ranges::any_of(
              busy, [&](auto& b) { return b.fd == wanted.fd && b.events == wanted.events; }))
        continue;
      auto moved = t.sending ? send(t.socket, t.data, t.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                             : recv(t.socket, t.data, t.size, MSG_DONTWAIT);
      if (comm && comm->faults_before != network_faults) moved = 0;
      if (moved > 0) {
        t.data += moved, t.size -= moved;
      } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
        if (!comm) return false;
        if (getenv("SIMGPU_REMOTE_ERRORS")) comm->network_state = ncclRemoteError;
        return spin(comm, [] { return false; });
      }
      if (t.size) busy.push_back(wanted);
    }
    if (!busy.empty()) poll(busy.data(), busy.size(), 10);
  }
}
template <class T>
Transfer in(int socket, T* data, size_t size = sizeof(T)) {
  return {socket, (char*)data, size, false};
}
template <class T>
Transfer out(int socket, T* data, size_t size = sizeof(T)) {
  return {socket, (char*)data, size, true};
}

int listener(Address& address) {
  // Not 127.0.0.1, where other tests' clients go on dialling the ports of what has ended.
  char host[256] = "127.0.0.2";
  if (getenv("SLURM_JOB_ID")) gethostname(host, sizeof host);
  addrinfo hints{.ai_family = AF_INET}, *found;
  if (getaddrinfo(host, nullptr, &hints, &found)) abort();
  address = *(Address*)found->ai_addr;
  freeaddrinfo(found);
  int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  socklen_t length = sizeof address;
  if (bind(socket, (sockaddr*)&address, length) || listen(socket, 1024)) abort();
  getsockname(socket, (sockaddr*)&address, &length);
  return socket;
}
int undelayed(int socket) {
  int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}
int dial(const Address& address) {
  int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (connect(socket, (sockaddr*)&address, sizeof address) && errno != EISCONN)
    if (errno != EINTR && errno != EALREADY) return close(socket), -1;
  return undelayed(socket);
}
int answer(ncclComm* comm, int listening) {
  pollfd wanted{listening, POLLIN};
  return spin(comm, [&] { return poll(&wanted, 1, 20) > 0; })
             ? undelayed(accept4(listening, nullptr, nullptr, SOCK_CLOEXEC))
             : -1;
}

// The thread behind a unique id: it gathers every rank's address and hands all of them back.
void introduce(int listening) {
  std::vector<int> callers;
  std::vector<Hello> members;
  do {
    Hello hello;
    callers.push_back(answer(nullptr, listening));
    if (!exchange(nullptr, {in(callers.back(), &hello)})) break;
    members.resize(hello.value), members[hello.rank] = hello;
  } while (callers.size() < members.size());
  for (int caller : callers)
    exchange(nullptr, {out(caller, members.data(), members.size() * sizeof(Hello))}), close(caller);
  close(listening);
}

bool connect_all(ncclComm* comm, int listening, const std::vector<Address>& addresses) {
  comm->sockets.assign(comm->size, {-1, -1, -1}), comm->linked.assign(comm->size, {});
  for (int peer = 0; peer < comm->rank; peer++)
    for (int channel = 0; channel < CHANNELS; channel++) {
      Hello hello{comm->rank, channel};
      int socket = comm->sockets[peer][channel] = dial(addresses[peer]);
      if (socket < 0 || !exchange(comm, {out(socket, &hello)})) return false;
    }
  for (int left = (comm->size - 1 - comm->rank) * CHANNELS; left--;) {
    Hello hello;
    int socket = answer(comm, listening);
    if (socket < 0 || !exchange(comm, {in(socket, &hello)})) return false;
    comm->sockets[hello.rank][hello.value] = socket;
  }
  return true;
}

bool gather_all(ncclComm* comm, Channel channel, const void* mine, void* all, size_t size) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; peer++)
    if (int socket = comm->sockets[peer][channel]; peer != comm->rank)
      transfers.push_back(out(socket, mine, size)),
          transfers.push_back(in(socket, (char*)all + peer * size, size));
  memmove((char*)all + comm->rank * size, mine, size);
  return exchange(comm, transfers);
}

// Two ranks may share a GPU only if NCCL_HOSTID makes their hosts look different.
size_t gpu_identity() {
  char host[256];
  gethostname(host, sizeof host);
  return std::hash<std::string>()(getenv("NCCL_HOSTID") ?: host) * 64 + simgpu::physical_device();
}

// An aborted kernel stops waiting, and writes whatever its buffers hold. These bytes are NaN.
void spoil(void* result, size_t size) { memset(result, 0xff, size); }

// Work on the host: the caller waits for it, unless the communicator is non-blocking.
ncclResult_t on_host(ncclComm* comm, std::function<bool()> work) {
  comm->host_calls++;
  auto run = [=] {
    auto result = work()               ? ncclSuccess
                  : comm->aborted      ? ncclInternalError
                  : last_error.empty() ? ncclSystemError
                                       : ncclInvalidUsage;
    comm->state = result, comm->host_calls--;
    return result;
  };
  if (comm->blocking) return run();
  comm->state = ncclInProgress;
  std::thread(run).detach();
  return ncclInProgress;
}

struct BFloat {
  uint16_t bits;
  BFloat(float value) {
    auto all = std::bit_cast<uint32_t>(value);
    bits = (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};
size_t width(ncclDataType_t type) {
  return std::array<size_t, 12>{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type];
}

template <class T, class Wide = T>
void reduce_as(const char* parts, int ranks, size_t count, ncclRedOp_t op, void* result) {
  for (size_t i = 0; i < count; i++) {
    Wide total = ((const T*)parts)[i];
    for (int rank = 1; rank < ranks; rank++) {
      Wide next = ((const T*)parts)[rank * count + i];
      total = op == ncclProd  ? total * next
              : op == ncclMax ? std::max(total, next)
              : op == ncclMin ? std::min(total, next)
                              : total + next;
    }
    ((T*)result)[i] = T(op == ncclAvg ? total / ranks : total);
  }
}
void reduce(const Bytes& parts, int ranks, size_t count, ncclDataType_t type, ncclRedOp_t op,
            void* result) {
  std::array by_type{reduce_as<int8_t>,          reduce_as<uint8_t>, reduce_as<int32_t>,
                     reduce_as<uint32_t>,        reduce_as<int64_t>, reduce_as<uint64_t>,
                     reduce_as<_Float16, float>, reduce_as<float>,   reduce_as<double>,
                     reduce_as<BFloat, float>};
  by_type.at(type)(parts.data(), ranks, count, op, result);
}

struct Call {
  ncclComm* comm;
  cudaStream_t stream;
  std::function<void()> collective;  // Or else a send or a receive:
  int peer;
  Transfer transfer;
};
thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;
thread_local std::vector<ncclComm*> aborting, revoking;

// NCCL connects at first use, on the host: a first collective, or a first message to a peer,
// blocks.
bool link(ncclComm* comm, const std::vector<Call>& calls) {
  static char token, answers[4096];
  std::vector<Transfer> greetings;
  for (auto& call : calls)
    if (call.collective) {
      if (!std::exchange(comm->collectives_linked, true) &&
          !gather_all(comm, COLLECTIVE, &token, answers, 1))
        return false;
    } else if (call.peer != comm->rank &&
               !std::exchange(comm->linked[call.peer][call.transfer.sending], true)) {
      int socket = comm->sockets[call.peer][SETUP];
      greetings.push_back(out(socket, &token)), greetings.push_back(in(socket, answers));
    }
  return exchange(comm, greetings);
}

void run_kernel(ncclComm* comm, const std::vector<Call>& calls) {
  std::vector<Transfer> transfers, own[2];
  // NCCL moves whole lines of 8 bytes. torch 2.9's pipelines receive 4 where they have sent 8.
  char padding[8] = {};
  for (auto& [_, stream, collective, peer, transfer] : calls)
    if (collective) {
      collective();
    } else if (peer == comm->rank) {
      own[transfer.sending].push_back(transfer);
    } else {
      transfers.push_back(transfer);
      transfers.push_back({transfer.socket, padding, -transfer.size % 8, transfer.sending});
    }
  for (size_t i = 0; i < own[0].size(); i++)
    memmove(own[0][i].data, own[1].at(i).data, own[0][i].size);
  if (!transfers.empty() && !exchange(comm, transfers))
    for (auto& transfer : transfers)
      if (!transfer.sending) spoil(transfer.data, transfer.size);
}

// Freeing a communicator's memory waits for the whole device, so also for another one's stuck
// kernel. It also waits until every graph that has captured the communicator is destroyed.
void release(ncclComm* comm) {
  spin(nullptr, [&] { return !comm->host_calls && comm->graphs.use_count() == 1; });
  simgpu::drain(comm->device);
  for (auto& sockets : std::exchange(comm->sockets, {}))
    for (int socket : sockets) close(socket);
}

bool poisoned() { return cudaPeekAtLastError() == cudaErrorAssert; }

ncclResult_t flush() {
  ncclResult_t result = ncclSuccess;
  // A revoke waits for its own kernels, and lowers the flag again whatever the host is doing.
  for (auto* comm : std::exchange(revoking, {})) {
    spin(nullptr, [&] { return comm->finished == comm->issued || poisoned(); });
    comm->aborted = false;
  }
  for (auto* comm : std::exchange(aborting, {})) release(comm);
  for (auto all = std::exchange(grouped, {}); !all.empty();) {
    auto* comm = all[0].comm;
    std::vector<Call> calls;
    std::erase_if(all,
                  [&](auto& call) { return call.comm == comm && (calls.push_back(call), true); });
    auto started = on_host(comm, [=] {
      cudaSetDevice(comm->device);
      if (!link(comm, calls)) return false;
      if (simgpu::capturing(calls[0].stream)) {
        simgpu::launch(calls[0].stream, [=, share = comm->graphs] { run_kernel(comm, calls); });
        return true;
      }
      simgpu::launch(calls[0].stream, [=, turn = comm->issued++] {
        spin(comm, [&] { return comm->finished == turn; });
        run_kernel(comm, calls);
        comm->finished++;
      });
      return true;
    });
    if (started != ncclSuccess) result = started;
  }
  return result;
}
ncclResult_t submit(Call call) {
  if (call.comm->aborted || call.comm->revoked) return ncclInvalidUsage;
  grouped.push_back(std::move(call));
  return group_depth ? ncclSuccess : flush();
}
ncclResult_t message(ncclComm* comm, cudaStream_t stream, int peer, const void* data, size_t size,
                     bool sending) {
  if (comm->aborted) return ncclInvalidUsage;
  return submit(
      {comm, stream, nullptr, peer, {comm->sockets[peer][POINT], (char*)data, size, sending}});
}
bool scatter_all(ncclComm* comm, const void* from, void* to, size_t size) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->size; peer++)
    if (int socket = comm->sockets[peer][COLLECTIVE]; peer != comm->rank)
      transfers.push_back(out(socket, (char*)from + peer * size, size)),
          transfers.push_back(in(socket, (char*)to + peer * size, size));
  memmove((char*)to + comm->rank * size, (char*)from + comm->rank * size, size);
  return exchange(comm, transfers);
}
}  // namespace

extern "C" {
// For tests: this process's communicators carry nothing more. Those made later work.
void simgpuLoseNetwork() { network_faults++; }

const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::thread(introduce, listener(*(Address*)id)).detach();
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  auto* comm = *made = new ncclComm{rank, size, !config || config->blocking != 0};
  return on_host(comm, [=, gpu = gpu_identity()] {
    Hello hello{.rank = rank, .value = size, .gpu = gpu};
    std::vector<Hello> members(size);
    std::vector<Address> addresses;
    int listening = listener(hello.address), root = dial(*(Address*)&id);
    bool connected = root >= 0 && exchange(comm, {out(root, &hello),
                                                  in(root, members.data(), size * sizeof(Hello))});
    last_error.clear();
    for (auto& member : members) {
      addresses.push_back(member.address);
      if (connected && std::ranges::count(members, member.gpu, &Hello::gpu) > 1)
        last_error = "Duplicate GPU detected";
    }
    connected = connected && last_error.empty() && connect_all(comm, listening, addresses);
    close(root), close(listening);
    return connected;
  });
}
ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  auto* comm = *made = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{0, 0, parent->blocking};
  return on_host(parent, [=] {
    Hello mine{key, color};
    std::vector<Hello> all(parent->size);
    int listening = listener(mine.address);
    bool connected = gather_all(parent, SETUP, &mine, all.data(), sizeof mine);
    if (connected && comm) {
      std::erase_if(all, [&](auto& other) { return other.value != color; });
      std::ranges::stable_sort(all, {}, &Hello::rank);
      std::vector<Address> addresses;
      for (auto& member : all) {
        if (!memcmp(&member, &mine, sizeof mine)) comm->rank = addresses.size();
        addresses.push_back(member.address);
      }
      comm->size = addresses.size();
      connected = connect_all(comm, listening, addresses);
    }
    close(listening);
    return connected;
  });
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  aborting.push_back(comm);
  return group_depth ? ncclSuccess : flush();
}
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  if (!comm) return ncclSuccess;
  if (comm->revoked.exchange(true)) return ncclInvalidArgument;
  comm->aborted = true;
  revoking.push_back(comm);
  return group_depth ? ncclSuccess : flush();
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  spin(comm, [&] { return comm->finished == comm->issued || poisoned(); });
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) release(comm);
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->state;
  if (*state == ncclSuccess) *state = comm->network_state;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (!group_depth) return ncclInvalidUsage;
  return --group_depth ? ncclSuccess : flush();
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(
      {comm, stream, [=] {
         Bytes parts(count * width(type) * comm->size);
         bool arrived = gather_all(comm, COLLECTIVE, from, parts.data(), count * width(type));
         if (root >= 0 && root != comm->rank) return;
         arrived ? reduce(parts, comm->size, count, type, op, to) : spoil(to, count * width(type));
       }});
}
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return ncclReduce(from, to, count, type, op, -1, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({comm, stream, [=] {
                   Bytes parts(count * width(type) * comm->size);
                   if (scatter_all(comm, from, parts.data(), count * width(type)))
                     reduce(parts, comm->size, count, type, op, to);
                   else
                     spoil(to, count * width(type));
                 }});
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({comm, stream, [=] {
                   if (!gather_all(comm, COLLECTIVE, from, to, count * width(type)))
                     spoil(to, count * width(type) * comm->size);
                 }});
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return submit({comm, stream, [=] {
                   if (!scatter_all(comm, from, to, count * width(type)))
                     spoil(to, count * width(type) * comm->size);
                 }});
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({comm, stream, [=, size = count * width(type)] {
                   if (comm->rank != root) {
                     if (comm->aborted ||
                         !exchange(comm, {in(comm->sockets[root][COLLECTIVE], (char*)to, size)}))
                       spoil(to, size);
                     return;
                   }
                   std::vector<Transfer> transfers;
                   for (int peer = 0; peer < comm->size; peer++)
                     if (peer != root)
                       transfers.push_back(out(comm->sockets[peer][COLLECTIVE], from, size));
                   memmove(to, from, size), exchange(comm, transfers);
                 }});
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return message(comm, stream, peer, data, count * width(type), true);
}
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return message(comm, stream, peer, data, count * width(type), false);
}
// torch 2.15 registers each of its allocator's segments, which only makes transfers faster.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
}

// Not simulated. The real library must never be handed one of our communicators.
#define REFUSED(name)                         \
  extern "C" int refused_##name() asm(#name); \
  int refused_##name() { return ncclInvalidUsage; }
REFUSED(ncclCommWindowRegister);
REFUSED(ncclCommShrink);
REFUSED(ncclCommGrow);
REFUSED(ncclCommSuspend);
REFUSED(ncclCommMemStats);
REFUSED(ncclCommInitRankScalable);
REFUSED(ncclRedOpCreatePreMulSum);
REFUSED(ncclAllReduceConfig);
REFUSED(ncclAllGatherConfig);
REFUSED(ncclAlltoAllConfig);
REFUSED(ncclBroadcastConfig);
REFUSED(ncclReduceConfig);
REFUSED(ncclReduceScatterConfig);
REFUSED(ncclGatherConfig);
REFUSED(ncclGather);
REFUSED(ncclDevCommCreate);
REFUSED(ncclCommGetUniqueId);
