// The calls of cuBLAS and cuDNN whose answers PyTorch reads. cuBLASLt's own descriptors need no
// device, and are left as they are.

#include <cublasLt.h>
#include <cudnn.h>

#include <algorithm>
#include <vector>

#include "state.h"

namespace {

template <class T, class Value>
cudnnStatus_t answer(T* out, Value value) {
  *out = static_cast<T>(value);
  return CUDNN_STATUS_SUCCESS;
}

template <class Handle>
cudnnStatus_t discard(Handle handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

// cuDNN's headers only declare these.

struct cudnnTensorStruct {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::vector<int> sizes;
  std::vector<int> strides;
};

struct cudnnRNNDataStruct {
  int64_t steps = 0;
};

/// Its buffer holds all matrices, and then all biases. A unit is one layer in one direction.
struct cudnnRNNStruct {
  int gates = 0;
  int directions = 0;
  int units = 0;
  int input = 0;
  int hidden = 0;
  int projected = 0;
  int itemsize = 0;

  /// A unit has a matrix for each gate and its input, one for each gate and its state, and perhaps
  /// a projection.
  int matrices() const { return 2 * gates + (projected != hidden ? 1 : 0); }
  std::pair<int, int> shape(int unit, int matrix) const {
    if (matrix >= gates) {
      return matrix < 2 * gates ? std::pair(hidden, projected) : std::pair(projected, hidden);
    }
    return {hidden, unit < directions ? input : directions * projected};
  }
  int64_t matrix_offset(int unit, int matrix) const {
    int64_t elements = 0;
    for (int i = 0; i < unit * matrices() + matrix; ++i) {
      const auto [rows, columns] = shape(i / matrices(), i % matrices());
      elements += int64_t{rows} * columns;
    }
    return elements * itemsize;
  }
  int64_t bias_offset(int unit, int bias) const {
    return matrix_offset(units, 0) + (int64_t{2} * unit * gates + bias) * hidden * itemsize;
  }
};

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* out) {
  *out = static_cast<cublasHandle_t>(mock::new_handle());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  *results = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* out) { return answer(out, mock::new_handle()); }

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* out) {
  return answer(out, new cudnnTensorStruct);
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return discard(tensor);
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t out, cudnnDataType_t type,
                                         int rank, const int* sizes, const int* strides) {
  return answer(out, cudnnTensorStruct{type, {sizes, sizes + rank}, {strides, strides + rank}});
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int, cudnnDataType_t* type,
                                         int* rank, int* sizes, int* strides) {
  std::ranges::copy(tensor->sizes, sizes);
  std::ranges::copy(tensor->strides, strides);
  *type = tensor->type;
  return answer(rank, tensor->sizes.size());
}

// Convolutions and attention have one algorithm each.

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t* out) {
  return answer(out, static_cast<void*>(new char));
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return discard(static_cast<char*>(static_cast<void*>(descriptor)));
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  int64_t value = 0;
  bool is_empty_list = type == CUDNN_TYPE_CHAR;
  switch (name) {
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
    case CUDNN_ATTR_ENGINE_KNOB_INFO:
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES:
      is_empty_list = true;
      break;
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
      value = mock::setting("CUDA_MOCK_WORKSPACE", 0);
      break;
    default:
      value = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
  }
  if (room > 0 && values != nullptr && type == CUDNN_TYPE_INT32) {
    answer(static_cast<int32_t*>(values), value);
  } else if (room > 0 && values != nullptr && type == CUDNN_TYPE_INT64) {
    answer(static_cast<int64_t*>(values), value);
  }
  return count != nullptr ? answer(count, is_empty_list ? 0 : 1) : CUDNN_STATUS_SUCCESS;
}

// Batch norm takes no workspace.

using Tensor = cudnnTensorDescriptor_t;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, Tensor, Tensor, Tensor, Tensor,
    cudnnActivationDescriptor_t, size_t* bytes) {
  return answer(bytes, 0);
}
cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                cudnnBatchNormOps_t, Tensor, Tensor,
                                                                Tensor, Tensor, Tensor, Tensor,
                                                                cudnnActivationDescriptor_t,
                                                                size_t* bytes) {
  return answer(bytes, 0);
}
cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t,
                                                                   cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t,
                                                                   cudnnActivationDescriptor_t,
                                                                   Tensor, size_t* bytes) {
  return answer(bytes, 0);
}

// Recurrent layers.

cudnnStatus_t cudnnCreateDropoutDescriptor(cudnnDropoutDescriptor_t* out) {
  static void* const handle = mock::new_handle();
  return answer(out, handle);
}
cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) {
  return answer(bytes, 1 << 20);
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* out) {
  return answer(out, new cudnnRNNStruct);
}
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) { return discard(rnn); }

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t out, cudnnRNNAlgo_t,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t,
                                       int32_t input, int32_t hidden, int32_t projected,
                                       int32_t layers, cudnnDropoutDescriptor_t, uint32_t) {
  const int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  *out = {1, directions, layers * directions, input, hidden, projected, 2};
  if (cell == CUDNN_LSTM || cell == CUDNN_GRU) {
    out->gates = cell == CUDNN_LSTM ? 4 : 3;
  }
  if (type == CUDNN_DATA_DOUBLE || type == CUDNN_DATA_FLOAT) {
    out->itemsize = type == CUDNN_DATA_DOUBLE ? 8 : 4;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t* out) {
  return answer(out, new cudnnRNNDataStruct);
}
cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t data) { return discard(data); }

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t out, cudnnDataType_t,
                                        cudnnRNNDataLayout_t, int length, int rows, int, const int*,
                                        void*) {
  return answer(&out->steps, int64_t{length} * rows);
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t* bytes) {
  return answer(bytes, rnn->bias_offset(rnn->units, 0));
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t data,
                                        size_t* workspace, size_t* reserve) {
  const int64_t states = data->steps * rnn->hidden * rnn->itemsize;
  if (reserve != nullptr) {
    *reserve = mode == CUDNN_FWD_MODE_TRAINING ? states * (rnn->gates + 2) * rnn->units : 0;
  }
  return answer(workspace, states * rnn->gates);
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t unit, size_t,
                                      const void* buffer, int32_t index, Tensor matrix,
                                      void** matrix_address, Tensor bias, void** bias_address) {
  char* start = const_cast<char*>(static_cast<const char*>(buffer));
  if (matrix != nullptr) {
    const auto [rows, columns] = rnn->shape(unit, index);
    *matrix = {.sizes = {1, rows, columns}, .strides = {rows * columns, columns, 1}};
    *matrix_address = start + rnn->matrix_offset(unit, index);
  }
  if (bias != nullptr) {
    *bias = {.sizes = {1, rnn->hidden, 1}, .strides = {rnn->hidden, 1, 1}};
    *bias_address = start + rnn->bias_offset(unit, index);
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
