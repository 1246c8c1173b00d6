// A model's configuration, which Triton hands over as JSON: reading it, checking it against an engine and completing
// it.
#pragma once

#include "base/json_reader.h"
#include "bridge.h"

typedef struct {
    const Json *json;
    int64_t max_batch; // 0 if the tensors have no batch axis for Triton
} Config;

typedef struct {
    int rank;
    int64_t sizes[KILN_MAX_RANK];
} Sizes;

typedef enum { INPUTS, OUTPUTS } Side;

int tensor_count(const kiln_engine *engine, Side side);
const kiln_tensor_info *tensor_at(const kiln_engine *engine, Side side, int index);
// Fails if there is none of that name.
int tensor_find(const kiln_engine *engine, Side side, const char *name);

Config config_read(Arena *arena, TritonModel *host);
// The elements or members of an object's member; none if it is absent.
int member_count(const Json *object, const char *key);
const Json *member_at(const Json *object, const char *key, int index);
// "" if it is absent.
const char *member_text(const Json *object, const char *key);

// The shape that the configuration gives a tensor in the model, with -1 for the batch. False if it gives none.
bool config_shape(const Config *config, Side side, const char *name, Sizes *shape);
// Fails unless what the configuration says of the tensors is true of the engine, and the backend can do all it asks.
void config_check(const Config *config, const kiln_engine *engine);
// Adds what is missing, if the server allows that, and hands it back. `may_batch` says that rows are independent.
void config_complete(Config *config, TritonModel *host, const kiln_engine *engine, bool may_batch);
