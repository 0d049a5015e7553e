// Stands in for libze_loader.so.1, after Intel's documentation: three drivers, one without the extension.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define UNINITIALIZED 0x78000001
#define INVALID_ARGUMENT 0x78000004
#define OUT_OF_HOST_MEMORY 0x70000002
#define SLOTS 16

typedef struct {
  size_t limit;
  void* starts[SLOTS];
} Driver;

static Driver drivers[] = {{SIZE_MAX, {0}}, {0, {0}}, {1 << 20, {0}}};
static int started;

static uint32_t replace(Driver* driver, void* old, void* new) {
  for (int slot = 0; slot < SLOTS; slot++) {
    if (driver->starts[slot] == old) {
      driver->starts[slot] = new;
      return 0;
    }
  }
  return INVALID_ARGUMENT;
}

static uint32_t import(Driver* driver, void* start, size_t size) {
  return size > driver->limit ? OUT_OF_HOST_MEMORY : replace(driver, NULL, start);
}

static uint32_t release(Driver* driver, void* start) { return replace(driver, start, NULL); }

uint32_t zeInit(uint32_t flags) {
  started = flags <= 1;
  return started ? 0 : INVALID_ARGUMENT;
}

uint32_t zeDriverGet(uint32_t* count, Driver** handles) {
  if (!started) return UNINITIALIZED;
  if (*count == 0) *count = 3;
  for (uint32_t index = 0; handles && index < *count; index++) handles[index] = &drivers[index];
  return 0;
}

uint32_t zeDriverGetExtensionFunctionAddress(Driver* driver, const char* name, void** function) {
  if (driver->limit == 0) return INVALID_ARGUMENT;
  if (!strcmp(name, "zexDriverImportExternalPointer")) *function = import;
  else if (!strcmp(name, "zexDriverReleaseImportedPointer")) *function = release;
  else return INVALID_ARGUMENT;
  return 0;
}

int drivers_holding(void* start) {
  int count = 0;
  for (int index = 0; index < 3; index++)
    for (int slot = 0; slot < SLOTS; slot++) count += drivers[index].starts[slot] == start;
  return count;
}
