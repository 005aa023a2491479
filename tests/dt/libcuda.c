/* Stands in for libcuda.so.1 beneath NVIDIA's real Python bindings. Device memory is host memory. */

#include <stdint.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { ATTRIBUTE_CONTEXT = 1, ATTRIBUTE_DEVICE_ORDINAL = 9 };
enum { LEGACY_STREAM = 1 };

/* For the test to set and read. */
uint64_t owning_context = 0x7000000077, last_context, first_stream, last_stream;
int depth;

static int init(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }

static int pointer_get_attribute(void *data, int attribute, uint64_t pointer) {
    if (pointer < 4096) return INVALID_VALUE;
    if (attribute == ATTRIBUTE_CONTEXT) *(uint64_t *)data = owning_context;
    else if (attribute == ATTRIBUTE_DEVICE_ORDINAL) *(int *)data = 3;
    else return INVALID_VALUE;
    return SUCCESS;
}

static int device_get(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
static int current_device(int *device) { *device = 0; return depth ? SUCCESS : INVALID_CONTEXT; }
static int retain(uint64_t *context, int device) { *context = 1000 + device; return SUCCESS; }
static int push(uint64_t context) { last_context = context; depth++; return SUCCESS; }
static int pop(uint64_t *context) { *context = last_context; depth--; return SUCCESS; }

static int synchronize(uint64_t stream) {
    if (!first_stream) first_stream = stream;
    last_stream = stream;
    return depth ? SUCCESS : INVALID_CONTEXT;
}

static int copy(void *to, const void *from, size_t length, uint64_t stream) {
    if (!depth) return INVALID_CONTEXT;
    if (stream != LEGACY_STREAM) return INVALID_VALUE;
    memcpy(to, from, length);
    return SUCCESS;
}

static const struct { const char *name; void *function; } FUNCTIONS[] = {
    {"cuInit", init}, {"cuPointerGetAttribute", pointer_get_attribute}, {"cuDeviceGet", device_get},
    {"cuDevicePrimaryCtxRetain", retain}, {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop},
    {"cuStreamSynchronize", synchronize}, {"cuMemcpyDtoHAsync", copy}, {"cuMemcpyHtoDAsync", copy},
    {"cuCtxGetDevice", current_device},
};

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = 0;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++)
        if (!strcmp(name, FUNCTIONS[i].name)) *function = FUNCTIONS[i].function;
    return *function ? SUCCESS : NOT_FOUND;
}
