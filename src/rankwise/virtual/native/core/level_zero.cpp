// Stands in for Intel's Level Zero loader, with one driver, as far as pinning needs it.
// The library is loaded privately, so only code that opens it by its path finds these names.
#include <cstdint>
#include <string_view>

#include "device.h"

namespace rankwise {

RANKWISE_EXPORT int rankwise_host_register(uintptr_t address, size_t size);
RANKWISE_EXPORT int rankwise_host_unregister(uintptr_t address);

namespace level_zero {

constexpr uint32_t kSuccess = 0;
constexpr uint32_t kInvalidArgument = 0x78000004;

// As with the real loader, its handle is not the one that the driver's extensions take.
char driver;
char loader_handle;

uint32_t import_pointer(void* handle, uintptr_t address, size_t size) {
  return handle == &driver && rankwise_host_register(address, size) ? kSuccess : kInvalidArgument;
}

uint32_t release_pointer(void* handle, uintptr_t address) {
  return handle == &driver && rankwise_host_unregister(address) ? kSuccess : kInvalidArgument;
}

RANKWISE_EXPORT uint32_t zeInit(uint32_t) { return kSuccess; }

RANKWISE_EXPORT uint32_t zeDriverGet(uint32_t* count, void** handles) {
  if (handles && *count > 0) handles[0] = &loader_handle;
  *count = 1;
  return kSuccess;
}

RANKWISE_EXPORT uint32_t zelLoaderTranslateHandle(int, void* handle, void** translated) {
  *translated = &driver;
  return handle == &loader_handle ? kSuccess : kInvalidArgument;
}

RANKWISE_EXPORT uint32_t zeDriverGetExtensionFunctionAddress(void*, const char* name, void** function) {
  std::string_view wanted = name;
  if (wanted == "zexDriverImportExternalPointer") {
    *function = reinterpret_cast<void*>(import_pointer);
  } else if (wanted == "zexDriverReleaseImportedPointer") {
    *function = reinterpret_cast<void*>(release_pointer);
  } else {
    return kInvalidArgument;
  }
  return kSuccess;
}

}  // namespace level_zero
}  // namespace rankwise
