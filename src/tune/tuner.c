#include "tune/tuner.h"

#include "backend/disk_cache.h"
#include "backend/labels.h"
#include "base/embedded.h"
#include "base/record.h"
#include "tune/candidate.h"
#include "tune/compile_queue.h"

// Wrong results in this many groups, from more than one tactic, point to the hardware.
enum { SUSPICIOUS_GROUPS = 3 };

Tuner *tuner_create(Arena *arena, Device *device, const EngineSource *source, Choices *choices) {
    Tuner *tuner = NEW(arena, Tuner);
    const char *forced = secure_getenv("KILN_TACTIC");
    *tuner = (Tuner){
        .arena = arena, .setup = {device, source}, .choices = choices, .forced = forced && *forced ? forced : NULL};
    if (!device->is_absent) {
        tuner->setup.flags = device->ops->allocate_flags(device, arena, CALL_FLAGS);
        tuner->setup.stream = device->ops->stream_create(device, arena);
    }
    return tuner;
}

// ---- Earlier choices ----

static bool uses_cache(const Tuner *tuner) {
    const Device *device = tuner->setup.device;
    return device->times_tactics && !device->is_absent && !tuner->forced && !tuner->checks_choices;
}

static Bytes cache_key(Arena *arena, const Tuner *tuner, const Group *group) {
    const HarnessSetup *setup = &tuner->setup;
    Text key = text_create(arena);
    record_put_string(&key, digest_text(group->digest).text);
    record_put_string(&key, source_digest);
    record_put_string(&key, setup->device->target);
    record_put_word(&key, (uint64_t)setup->source->workspace);
    record_put_string(&key, setup->source->disabled ? setup->source->disabled : "");
    return record_bytes_of(&key);
}

static void load_choice(const Tuner *tuner, const Group *group, Choice *choice) {
    Device *device = tuner->setup.device;
    choice->is_chain = group->kind == GROUP_CHAIN;
    if (*choice->tactic || !choice->is_chain) {
        const Tactic *tactic = tactic_named(device, choice->tactic);
        if (!tactic)
            fail(KILN_NO_DEVICE, "this device has no such tactic");
        if (!device->is_absent)
            choice->kernel = kernel_load(tuner->choices->arena, device, group, tactic, &choice->config, choice->built);
    }
    choice->is_ready = true;
}

static bool try_choice(const Tuner *tuner, const Group *group, Choice *choice) {
    kiln_status status;
    CATCH(status, load_choice(tuner, group, choice));
    if (!status)
        return true;
    kiln_code code = kiln_status_code(status);
    if (code == KILN_OUT_OF_MEMORY || code == KILN_DEVICE_FAULT)
        fail_with(status);
    log_message(tuner->setup.device->log, KILN_LOG_INFO, "an earlier choice of %s no longer loads: %s", choice->tactic,
                kiln_status_message(status));
    kiln_status_free(status);
    // So that it is not tried again for each equal group.
    choice->tactic = NULL;
    return false;
}

// Whether one of these tactics, which lacked its library when the choice was made, now has something to propose.
static bool has_new_rival(const Tuner *tuner, const Group *group, const char *absentees) {
    const HarnessSetup *setup = &tuner->setup;
    Proposals proposals = {.arena = arena_scratch(), .workspace_limit = setup->source->workspace};
    for (int i = 0; i < setup->device->n_tactics; i++)
        if (name_is_listed(absentees, setup->device->tactics[i]->name))
            setup->device->tactics[i]->propose(setup->device, group, &proposals);
    return proposals.configs.count > 0;
}

static void read_entry(const Tuner *tuner, const Group *group, Bytes entry, Choice *choice) {
    if (!has_new_rival(tuner, group, record_string(&entry)))
        *choice = choice_read(&entry);
}

static Choice *cached_choice(const Tuner *tuner, const Group *group) {
    Arena *scratch = arena_scratch();
    Choices *choices = tuner->choices;
    Bytes entry =
        cache_get(tuner->setup.device->cache, choices->arena, CACHE_CHOICES, cache_key(scratch, tuner, group));
    arena_destroy(scratch);
    if (!entry.data)
        return NULL;
    Choice choice = {0};
    kiln_status status;
    CATCH(status, read_entry(tuner, group, entry, &choice));
    kiln_status_free(status);
    return !status && digest_same(choice.key, group->digest) && try_choice(tuner, group, &choice)
               ? choices_add(choices, &choice)
               : NULL;
}

static bool awaits_check(const Tuner *tuner, const Choice *choice) {
    if (!tuner->checks_choices || !choice)
        return tuner->checks_choices;
    const Tactic *tactic =
        choice->tactic && !choice->is_ready ? tactic_named(tuner->setup.device, choice->tactic) : NULL;
    return tactic && !tactic->generic;
}

Choice *tuner_recall(Tuner *tuner, const Group *group) {
    Choice *choice = choices_find(tuner->choices, group->digest);
    if (awaits_check(tuner, choice))
        return NULL;
    if (choice && (choice->is_ready || (choice->tactic && try_choice(tuner, group, choice))))
        return choice;
    if (tuner->exact)
        fail(KILN_BAD_ENGINE, "the engine has no tactic that works here for %s; leave out \"exact\" to tune it again",
             group_label(arena_scratch(), group));
    tuner->n_decided++;
    return uses_cache(tuner) ? cached_choice(tuner, group) : NULL;
}

// ---- Tuning jobs ----

static void cache_choice(const Tuner *tuner, const Contest *contest) {
    if (!contest->cache_key.size)
        return;
    Text entry = text_create(arena_scratch());
    record_put_string(&entry, contest->absentees);
    choice_write(&entry, contest->choice);
    cache_put(tuner->setup.device->cache, CACHE_CHOICES, contest->cache_key, record_bytes_of(&entry));
    arena_destroy(entry.arena);
}

static void decide(Tuner *tuner, TuningJob *job) {
    Arena *arena = tuner->arena;
    // A tuning job that found no memory for its harness stops being tried, and its stopgap must not be cached.
    const bool meant_to_try = job->is_tried;
    Contest contest = {job_decide(job, tuner), .absentees = arena_format(arena, "%s", job->absentees.data)};
    if (uses_cache(tuner) && job->is_tried == meant_to_try)
        contest.cache_key = (Bytes){arena_copy(arena, job->cache_key.data, job->cache_key.size), job->cache_key.size};
    cache_choice(tuner, &contest);
    for (int i = 0; i < job->rivals.count && contest.choice->kernel; i++) {
        arena_adopt(arena, job->rivals.items[i]->arena);
        VEC_PUSH(arena, &contest.rivals, *job->rivals.items[i]);
    }
    if (contest.rivals.count)
        VEC_PUSH(arena, &tuner->contests, contest);
}

void tuner_prefer(const Tuner *tuner, const Contest *contest, const Candidate *rival) {
    candidate_keep(rival, tuner->choices->arena, contest->choice);
    contest->choice->time_us = rival->time_us;
    cache_choice(tuner, contest);
}

void tuner_choose(Tuner *tuner, const Groups *groups) {
    Device *device = tuner->setup.device;
    Arena *scratch = arena_scratch();
    Table *entered = table_create(scratch);
    VEC(TuningJob *) jobs = {0};
    double start = clock_seconds();
    for (int i = 0; i < groups->count; i++) {
        const Group *group = groups->items[i];
        TuningJob *job = table_get(entered, &group->digest, sizeof group->digest);
        log_progress(device->log, "finding tactics", i, groups->count);
        if (!job && tuner_recall(tuner, group))
            continue;
        if (!job) {
            job = job_create(scratch, tuner, group, cache_key(scratch, tuner, group));
            table_put(entered, &group->digest, sizeof group->digest, job);
            VEC_PUSH(scratch, &jobs, job);
        }
        job->uses++;
    }
    jobs_close(jobs.items, jobs.count, tuner);

    double proposed = clock_seconds();
    double deciding = 0;
    int wrong_before = tuner->wrong_groups;
    CompileQueue *queue = compile_queue_start(scratch, device, jobs.items, jobs.count);
    for (int i = 0; i < jobs.count; i++) {
        compile_queue_wait(queue, i, jobs.count);
        deciding -= clock_seconds();
        decide(tuner, jobs.items[i]);
        arena_destroy(jobs.items[i]->arena);
        deciding += clock_seconds();
    }
    if (jobs.count)
        log_message(device->log, KILN_LOG_VERBOSE,
                    "%d distinct layers: proposing took %.3f s, waiting for %d candidates to compile %.3f s, and "
                    "checking and timing %.3f s",
                    jobs.count, proposed - start, compile_queue_count(queue), clock_seconds() - proposed - deciding,
                    deciding);
    if (wrong_before < tuner->wrong_groups && tuner->wrong_groups >= SUSPICIOUS_GROUPS && tuner->several_wrong_tactics)
        log_message(device->log, KILN_LOG_WARNING,
                    "unrelated tactics gave wrong results in %d layers, which suggests faulty memory; "
                    "run `kiln doctor --memtest`",
                    tuner->wrong_groups);
    arena_destroy(scratch);
}
