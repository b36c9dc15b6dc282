// A libcuda.so.1 that hands every call to the test which started the process: see `remote.py`.
// It is compiled against NVIDIA's cuda.h, which checks each prototype here.
// It is a driver for CUDA 12.0, the oldest that Tensmith runs on.

#include <cuda.h>
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#undef cuEventElapsedTime  // later headers give the name to a later function

namespace {

constexpr int VERSION = 12000;

enum : uint64_t { RETURN, READ, WRITE, LENGTH };

// Each thread has its own, as it has its own stack of contexts.
struct Channel {
  FILE *in, *out;
  Channel() {
    const char *path = getenv("MOCK_CUDA_SOCKET");
    sockaddr_un address = {AF_UNIX, {}};
    if (path) strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    const int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(descriptor, (sockaddr *)&address, sizeof address)) abort();
    in = fdopen(descriptor, "r"), out = fdopen(dup(descriptor), "w");
  }
};
thread_local Channel channel;

// Sends a line for the call, then lets the test use this process's memory until it gives a result.
template <class... Arguments>
CUresult forward(const char *name, Arguments... arguments) {
  auto [in, out] = channel;
  fputs(name, out);
  (fprintf(out, " %llu", (unsigned long long)arguments), ...);
  fputs("\n", out);
  for (uint64_t request[3]; !fflush(out) && fread(request, sizeof request, 1, in);) {
    auto [action, address, size] = request;
    if (action == RETURN) return CUresult(size);
    if (action == READ) fwrite((void *)address, 1, size, out);
    if (action == WRITE && fread((void *)address, 1, size, in) != size) break;
    if (action == LENGTH) fprintf(out, "%zu\n", strlen((char *)address));
  }
  abort();
}

}  // namespace

#define FORWARD(...) { return forward(__func__, ##__VA_ARGS__); }

extern "C" {

CUresult cuInit(unsigned flags) FORWARD(flags)
CUresult cuDeviceGet(CUdevice *device, int ordinal) FORWARD(device, ordinal)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device)
  FORWARD(value, which, device)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) FORWARD(context, device)
CUresult cuDevicePrimaryCtxRelease(CUdevice device) FORWARD(device)
CUresult cuCtxGetCurrent(CUcontext *context) FORWARD(context)
CUresult cuCtxGetDevice(CUdevice *device) FORWARD(device)
CUresult cuCtxSetCurrent(CUcontext context) FORWARD(context)
CUresult cuCtxPushCurrent(CUcontext context) FORWARD(context)
CUresult cuCtxPopCurrent(CUcontext *context) FORWARD(context)
CUresult cuCtxSynchronize() FORWARD()
CUresult cuStreamSynchronize(CUstream stream) FORWARD(stream)
CUresult cuModuleLoadData(CUmodule *module, const void *image) FORWARD(module, image)
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values)
  FORWARD(module, image, count, options, values)
CUresult cuModuleUnload(CUmodule module) FORWARD(module)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
  FORWARD(function, module, name)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value)
  FORWARD(function, which, value)
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) FORWARD(address, size)
CUresult cuMemFree(CUdeviceptr address) FORWARD(address)
CUresult cuMemsetD8(CUdeviceptr address, unsigned char byte, size_t size)
  FORWARD(address, byte, size)
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) FORWARD(to, from, size)
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) FORWARD(to, from, size)
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
  FORWARD(to, from, size, stream)
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
  FORWARD(to, from, size, stream)
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream)
  FORWARD(to, from, size, stream)
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **parameters, void **extra)
  FORWARD(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) FORWARD(status, stream)
CUresult cuGraphCreate(CUgraph *graph, unsigned flags) FORWARD(graph, flags)
CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *before,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *parameters)
  FORWARD(node, graph, before, count, parameters)
CUresult cuGraphInstantiateWithFlags(CUgraphExec *runnable, CUgraph graph, unsigned long long flags)
  FORWARD(runnable, graph, flags)
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec runnable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *parameters)
  FORWARD(runnable, node, parameters)
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) FORWARD(runnable, stream)
CUresult cuGraphExecDestroy(CUgraphExec runnable) FORWARD(runnable)
CUresult cuGraphDestroy(CUgraph graph) FORWARD(graph)
CUresult cuEventCreate(CUevent *event, unsigned flags) FORWARD(event, flags)
CUresult cuEventRecord(CUevent event, CUstream stream) FORWARD(event, stream)
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
  FORWARD(milliseconds, start, end)
CUresult cuEventDestroy(CUevent event) FORWARD(event)

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// cuda-bindings finds every other function through this one.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = nullptr;
  if (version > VERSION) return CUDA_ERROR_INVALID_VALUE;
  *function = dlsym(self, name);
  if (!*function) *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
}
