#include "aten/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

namespace wholebatch {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The pool takes its streams in turns, and the allocator caches memory for each.
c10::Stream side_stream(c10::Device device) {
  thread_local std::unordered_map<c10::Device, c10::Stream> streams;
  if (!streams.contains(device)) {
    streams.emplace(device,
                    c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
  return streams.at(device);
}

void* native_handle(c10::Stream stream) { return stream.native_handle(); }

}  // namespace wholebatch
