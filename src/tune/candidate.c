// One candidate: building and loading it, and what follows when it fails.
#include "tune/candidate.h"

#include "backend/disk_cache.h"
#include "backend/labels.h"
#include "base/record.h"

#include <string.h>

int candidates_by_estimate(const void *left, const void *right) {
    const Candidate *a = left;
    const Candidate *b = right;
    if (a->config.estimate_us != b->config.estimate_us)
        return a->config.estimate_us < b->config.estimate_us ? -1 : 1;
    int by_name = strcmp(a->tactic->name, b->tactic->name);
    return by_name ? by_name : a->number - b->number;
}

// ---- Building and loading ----

static void build(const Contest *contest, Candidate *candidate, Device *device) {
    Bytes built = candidate->tactic->build(device, contest->group, &candidate->config, arena_scratch());
    if (built.size)
        candidate->built = (Bytes){arena_copy(candidate->arena, built.data, built.size), built.size};
}

void candidate_build(const Contest *contest, Candidate *candidate, Device *device) {
    if (candidate->tactic->build && !candidate->is_built)
        CATCH(candidate->failure, build(contest, candidate, device));
    candidate->is_built = true;
}

static void load(const Contest *contest, Candidate *candidate, const Judge *judge) {
    Kernel *kernel = kernel_load(candidate->arena, judge->bench.device, contest->group, candidate->tactic,
                                 &candidate->config, candidate->built);
    int64_t workspace = dim_typical(kernel->workspace);
    if (!candidate->tactic->generic && workspace > judge->bench.recipe->workspace)
        fail(KILN_UNSUPPORTED, "it needs a workspace of %s, which is over the limit",
             size_text((uint64_t)workspace).text);
    candidate->kernel = kernel;
}

bool candidate_make_ready(const Contest *contest, Candidate *candidate, const Judge *judge) {
    candidate_build(contest, candidate, judge->bench.device);
    if (!candidate->failure && !candidate->kernel && !judge->bench.device->is_absent)
        CATCH(candidate->failure, load(contest, candidate, judge));
    return !candidate->failure;
}

// ---- Failures ----

_Noreturn void candidate_fail(const Contest *contest, Candidate *candidate) {
    const char *config = config_label(contest->arena, candidate->tactic, &candidate->config);
    const char *group = group_label(contest->arena, contest->group);
    kiln_status failure = candidate->failure;
    candidate->failure = NULL;
    fail_with(status_prefix(failure, "%s failed for %s", config, group));
}

static void put_identity(Text *out, const Candidate *candidate) {
    record_put_string(out, candidate->tactic->name);
    text_append(out, candidate->config.parameters, sizeof candidate->config.parameters);
}

Bytes contest_faults(const Contest *contest, const Judge *judge) {
    return cache_get(judge->bench.device->cache, contest->arena, CACHE_FAULTS, contest->cache_key);
}

bool candidate_has_faulted(const Contest *contest, const Candidate *candidate, Bytes faults) {
    if (!faults.size)
        return false;
    Text identity = text_create(contest->arena);
    put_identity(&identity, candidate);
    return memmem(faults.data, faults.size, identity.data, identity.size) != NULL;
}

// A fault leaves the device unusable in this process, so all that can be done is to spare the next build.
static _Noreturn void remember_fault(const Contest *contest, const Candidate *candidate, const Judge *judge) {
    Text faults = text_create(contest->arena);
    Bytes earlier = contest_faults(contest, judge);
    if (earlier.size)
        text_append(&faults, earlier.data, earlier.size);
    put_identity(&faults, candidate);
    cache_put(judge->bench.device->cache, CACHE_FAULTS, contest->cache_key, record_bytes_of(&faults));
    bool kept = candidate_has_faulted(contest, candidate, contest_faults(contest, judge));
    fail(KILN_DEVICE_FAULT, "%s faulted the device while it was tried for %s. %s. The fault was: %s",
         config_label(contest->arena, candidate->tactic, &candidate->config),
         group_label(contest->arena, contest->group),
         kept ? "It will be skipped from now on: build again, in a new process"
              : "The cache cannot keep that, so name the tactic in the option \"disable\" and build again",
         kiln_status_message(candidate->failure));
}

void candidate_drop(const Contest *contest, Candidate *candidate, const Judge *judge, kiln_log_level level) {
    kiln_code code = kiln_status_code(candidate->failure);
    if (code == KILN_DEVICE_FAULT && !candidate->tactic->generic && !judge->forced)
        remember_fault(contest, candidate, judge);
    // A tactic may decline late, but under KILN_TACTIC nothing else may go wrong.
    if (code == KILN_DEVICE_FAULT || (judge->forced && code != KILN_UNSUPPORTED))
        candidate_fail(contest, candidate);
    // Where estimates decide, a model always gets the same engine: a passing lack of memory must not make a slow one.
    if (code == KILN_OUT_OF_MEMORY && !judge->bench.device->times_tactics)
        candidate_fail(contest, candidate);
    log_message(judge->bench.device->log, level, "dropped %s for %s: %s",
                config_label(contest->arena, candidate->tactic, &candidate->config),
                group_label(contest->arena, contest->group), kiln_status_message(candidate->failure));
}
