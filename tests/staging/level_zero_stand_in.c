// Stands in for libze_loader.so.1, after Intel's documentation: three drivers, one without the extension.
// As with several real drivers, the loader's handles are not the drivers' own. Each driver has one GPU.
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
static Driver* loader_handles[] = {&drivers[0], &drivers[1], &drivers[2]};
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

static int is_own(Driver* driver) { return driver == &drivers[0] || driver == &drivers[2]; }

static uint32_t import(Driver* driver, void* start, size_t size) {
  if (!is_own(driver)) return INVALID_ARGUMENT;
  return size > driver->limit ? OUT_OF_HOST_MEMORY : replace(driver, NULL, start);
}

static uint32_t release(Driver* driver, void* start) {
  return is_own(driver) ? replace(driver, start, NULL) : INVALID_ARGUMENT;
}

uint32_t zeInit(uint32_t flags) {
  started = flags <= 1;
  return started ? 0 : INVALID_ARGUMENT;
}

uint32_t zeDriverGet(uint32_t* count, Driver*** handles) {
  if (!started) return UNINITIALIZED;
  if (*count == 0) *count = 3;
  for (uint32_t index = 0; handles && index < *count; index++) handles[index] = &loader_handles[index];
  return 0;
}

uint32_t zeDeviceGet(Driver** handle, uint32_t* count, void** devices) {
  *count = 1;
  return 0;
}

uint32_t zelLoaderTranslateHandle(int type, Driver** handle, Driver** own) {
  *own = *handle;
  return type == 0 ? 0 : INVALID_ARGUMENT;
}

uint32_t zeDriverGetExtensionFunctionAddress(Driver** handle, const char* name, void** function) {
  if ((*handle)->limit == 0) return INVALID_ARGUMENT;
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
