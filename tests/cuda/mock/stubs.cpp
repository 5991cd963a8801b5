// The calls whose arguments do not matter. NVIDIA's headers would clash with these declarations.

#include <array>
#include <atomic>
#include <cstdlib>

#include "state.h"

namespace mock {
namespace {

std::atomic<int64_t>& value_of(Counter counter) {
  static std::array<std::atomic<int64_t>, static_cast<size_t>(Counter::Count)> values;
  return values.at(static_cast<size_t>(counter));
}

}  // namespace

int add(Counter counter, int64_t amount) {
  value_of(counter) += amount;
  return 0;
}

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : otherwise;
}

void* new_handle() { return new std::array<int64_t, 32>{}; }

}  // namespace mock

extern "C" int64_t cuda_mock_count(int counter) {
  return mock::value_of(static_cast<mock::Counter>(counter));
}

#define RETURNS(value, name) \
  extern "C" int name() { return value; }
#define SUCCEEDS(name) RETURNS(0, name)
#define LAUNCHES(name) RETURNS(mock::add(mock::Counter::Launches), name)
#define WAITS(name) RETURNS(mock::add(mock::Counter::Waits), name)

// NVRTC must find no driver.
RETURNS(100, cuInit)
RETURNS(100, cuGetExportTable)

WAITS(cudaDeviceSynchronize)
WAITS(cudaEventSynchronize)
WAITS(cudaStreamSynchronize)

LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaLaunchCooperativeKernel)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasZgemm_v2)
LAUNCHES(cublasCgemm_v2)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)
LAUNCHES(cudnnRNNForward)

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnDestroyDropoutDescriptor)
SUCCEEDS(cudnnGetStream)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnSetStream)
