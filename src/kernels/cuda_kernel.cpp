#include "kernels/cuda_kernel.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string>

#include "aten/internals.h"
#include "aten/streams.h"

namespace wholebatch::ops {
namespace {

/// One of NVIDIA's C libraries. Its functions return zero for success.
class Library {
 public:
  explicit Library(std::string file) : file_(std::move(file)) {}

  /// The arguments must have the very types of the function's, but for what pointers point to.
  template <class... Arguments>
  int try_call(const char* name, Arguments... arguments) const {
    void* symbol = dlsym(RTLD_DEFAULT, name);
    if (void* handle = symbol == nullptr ? dlopen(file_.c_str(), RTLD_LAZY) : nullptr) {
      symbol = dlsym(handle, name);
    }
    TORCH_CHECK(symbol != nullptr, name, " was not found in ", file_);
    return reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int status = try_call(name, arguments...);
    TORCH_CHECK(status == 0, name, " failed with the code ", status);
  }

 private:
  std::string file_;
};

Library driver() { return Library("libcuda.so.1"); }
Library runtime() { return Library(c10::str("libcudart.so.", cuda_release())); }

/// Machine code, since a driver refuses the PTX of an NVRTC that is newer than itself.
std::string compile(const char* source, int device) {
  constexpr int kMajorAttribute = 75;
  std::array<int, 2> capability{};
  runtime().call("cudaDeviceGetAttribute", capability.data(), kMajorAttribute, device);
  runtime().call("cudaDeviceGetAttribute", &capability[1], kMajorAttribute + 1, device);
  const std::string target = c10::str("--gpu-architecture=sm_", capability[0], capability[1]);
  // The host rounds a product before it adds to it.
  const std::array options{target.c_str(), "--std=c++17", "-default-device", "--fmad=false"};

  const Library nvrtc(c10::str("libnvrtc.so.", cuda_release()));
  void* program = nullptr;
  nvrtc.call("nvrtcCreateProgram", &program, source, "wholebatch.cu", 0, nullptr, nullptr);
  const auto destroy =
      c10::make_scope_exit([&] { nvrtc.try_call("nvrtcDestroyProgram", &program); });
  const auto fetch = [&](const std::string& what) {
    size_t size = 0;
    nvrtc.call((what + "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    nvrtc.call(what.c_str(), program, bytes.data());
    return bytes;
  };
  const int status = nvrtc.try_call("nvrtcCompileProgram", program,
                                    static_cast<int>(options.size()), options.data());
  TORCH_CHECK(status == 0, fetch("nvrtcGetProgramLog").c_str());
  return fetch("nvrtcGetCUBIN");
}

/// A thread that has only taken cached memory so far has no context.
void bind_context(int device) {
  void* context = nullptr;
  if (driver().try_call("cuCtxGetCurrent", &context) != 0 || context == nullptr) {
    runtime().call("cudaSetDevice", device);
  }
}

}  // namespace

void* CudaKernel::function_for(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = functions_.try_emplace(device.index(), nullptr);
  try {
    if (is_new) {
      const std::string code = compile(source_, device.index());
      void* module = nullptr;
      void* function = this;  // Only a failure leaves it null.
      bind_context(device.index());
      driver().call("cuModuleLoadData", &module, code.data());
      driver().call("cuModuleGetFunction", &function, module, name_);
      entry->second = function;
    }
  } catch (const c10::Error& error) {
    TORCH_WARN("wholebatch: ", name_,
               " cannot be compiled for this GPU, so the CPU does its work, ",
               "which is slow. The cause: ", error.what_without_backtrace());
  }
  return entry->second;
}

bool CudaKernel::launch(c10::Device device, int64_t count, std::span<void*> arguments) {
  constexpr unsigned kThreads = 256;
  constexpr int64_t kMostBlocks = 1 << 14;
  const c10::DeviceGuard guard(device);
  void* function = function_for(device);
  if (function != nullptr) {
    const auto blocks = static_cast<unsigned>(std::min((count - 1) / kThreads + 1, kMostBlocks));
    bind_context(device.index());
    driver().call("cuLaunchKernel", function, blocks, 1U, 1U, kThreads, 1U, 1U, 0U,
                  native_handle(current_stream(device)), arguments.data(), nullptr);
  }
  return function != nullptr;
}

}  // namespace wholebatch::ops
