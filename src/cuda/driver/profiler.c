#include "cuda/driver/profiler.h"

#include <dlfcn.h>
#include <pthread.h>

// The numbers and tables of nvtxTypes.h. A profiler asks for each module's slots, and puts its functions into them.
enum { NVTX_VERSION = 3, TABLE_OF_CALLBACKS = 1, TABLE_OF_VERSIONS = 3 };
enum { CORE_MODULE = 1, N_MODULES = 7, PUSH_SLOT = 9, POP_SLOT = 11, N_SLOTS = 16 };

typedef void (*Function)(void);

static Function functions[N_MODULES][N_SLOTS];
static Function *slots[N_MODULES][N_SLOTS + 1];

static int get_slots(int module, Function ***table, unsigned *size) {
    if (module < CORE_MODULE || module >= N_MODULES)
        return 0;
    for (int i = 1; i < N_SLOTS; i++)
        slots[module][i] = &functions[module][i];
    if (table)
        *table = slots[module];
    if (size)
        *size = N_SLOTS;
    return 1;
}

static void ignore_version(uint32_t version) { (void)version; }

static const void *get_table(uint32_t which) {
    static const struct {
        size_t size;
        int (*get_slots)(int, Function ***, unsigned *);
    } callbacks = {sizeof callbacks, get_slots};
    static const struct {
        size_t size;
        uint32_t version, reserved;
        void (*set_version)(uint32_t);
    } versions = {sizeof versions, NVTX_VERSION, 0, ignore_version};
    if (which == TABLE_OF_CALLBACKS)
        return &callbacks;
    return which == TABLE_OF_VERSIONS ? &versions : NULL;
}

static bool is_attached;

static void find_profiler(void) {
    const char *path = secure_getenv("NVTX_INJECTION64_PATH");
    void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
    int (*initialize)(const void *(*)(uint32_t)) = NULL;
    if (library)
        *(void **)&initialize = dlsym(library, "InitializeInjectionNvtx2");
    is_attached =
        initialize && initialize(get_table) && functions[CORE_MODULE][PUSH_SLOT] && functions[CORE_MODULE][POP_SLOT];
}

void profiler_attach(Device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_profiler);
    if (!is_attached)
        return;
    device->push_range = (int (*)(const char *))functions[CORE_MODULE][PUSH_SLOT];
    device->pop_range = (int (*)(void))functions[CORE_MODULE][POP_SLOT];
}
