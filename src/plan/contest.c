#include "plan/contest.h"

#include "plan/cache.h"
#include "plan/plugin.h"
#include "plan/record.h"
#include "plan/report.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Pruning. Estimates compare well within a tactic, and only roughly between tactics.
enum { MOST_PER_TACTIC = 8 };
static const double WITHIN_TACTIC = 2.5, BETWEEN_TACTICS = 10;

// Compiling. Beyond each tactic's best for each group, a build tries this many, or for a large model this many a group.
// One takes about a third of a second on one core.
enum { FURTHER_CANDIDATES = 160, FURTHER_PER_GROUP = 2 };

// Timing. Every candidate gets a short look, and the few that come close get a longer one.
static const double FIRST_BUDGET_US = 600, FINAL_BUDGET_US = 2500, FINALIST_MARGIN = 1.12;
enum { FINALISTS = 4 };
// One launch tells that a candidate is hopeless if it takes this many times the best, plus the host's overhead, which a
// library on a busy host makes large.
static const double HOPELESS = 2, LAUNCH_OVERHEAD_US = 400;
// A chain has to save this share of its parts' time.
static const double LEAST_CHAIN_GAIN = 0.01;
static const double FORCED_GAIN_US = 1e12;

static const char FAULTS[] = "faults";

// ---- Gathering the candidates ----

enum { NOT_FORCED = -2, EVERY_CANDIDATE = -1 };

// What a list such as "a,b:2" says of a tactic: one of the two above, or a candidate's number.
static long forced_number(const char *list, const char *name) {
    size_t length = strlen(name);
    for (const char *item = list; item && *item; item += strcspn(item, ","), item += *item == ',') {
        if (strncmp(item, name, length) != 0)
            continue;
        if (item[length] == ':')
            return labs(strtol(item + length + 1, NULL, 10));
        if (!item[length] || item[length] == ',')
            return EVERY_CANDIDATE;
    }
    return NOT_FORCED;
}

static bool is_forced(const Judge *judge, const char *name) { return forced_number(judge->forced, name) != NOT_FORCED; }

static void put_identity(Text *out, const Candidate *candidate) {
    record_put_string(out, candidate->tactic->name);
    text_append(out, candidate->config.parameters, sizeof candidate->config.parameters);
}

static bool has_faulted(Arena *arena, Bytes faults, const Candidate *candidate) {
    if (!faults.size)
        return false;
    Text identity = text_create(arena);
    put_identity(&identity, candidate);
    return memmem(faults.data, faults.size, identity.data, identity.size) != NULL;
}

static void collect(Contest *contest, const Judge *judge, const Tactic *tactic, Bytes faults) {
    Device *device = judge->bench.device;
    Proposals proposals = {.arena = contest->arena, .workspace_limit = judge->bench.recipe->workspace};
    kiln_status status;
    CATCH(status, tactic->propose(device, contest->group, &proposals));
    kiln_code code = kiln_status_code(status);
    if (status && (tactic->generic || judge->forced || code == KILN_OUT_OF_MEMORY || code == KILN_DEVICE_FAULT))
        fail_with(status);
    if (status) {
        log_message(device->log, KILN_LOG_INFO, "%s refused %s: %s", tactic->name,
                    group_label(contest->arena, contest->group), kiln_status_message(status));
        kiln_status_free(status);
        return;
    }
    long forced = forced_number(judge->forced, tactic->name);
    for (int i = 0; i < proposals.configs.count; i++) {
        Candidate candidate = {tactic, proposals.configs.items[i], i, .time_us = INFINITY};
        candidate.may_win = forced == EVERY_CANDIDATE || (forced >= 0 && forced % proposals.configs.count == i);
        contest->is_forced |= candidate.may_win;
        if (has_faulted(contest->arena, faults, &candidate))
            log_message(
                device->log, KILN_LOG_WARNING, "skipped %s for %s, since it faulted the device in an earlier build",
                config_label(contest->arena, tactic, &candidate.config), group_label(contest->arena, contest->group));
        else
            VEC_PUSH(contest->arena, &contest->candidates, candidate);
    }
}

static int compare_estimates(const void *left, const void *right) {
    const Candidate *a = left;
    const Candidate *b = right;
    if (a->config.estimate_us != b->config.estimate_us)
        return a->config.estimate_us < b->config.estimate_us ? -1 : 1;
    int by_name = strcmp(a->tactic->name, b->tactic->name);
    return by_name ? by_name : a->number - b->number;
}

// Puts the candidates in the order of their estimates, and rules out those without a chance.
static void prune(Contest *contest, const Judge *judge) {
    Candidate *candidates = contest->candidates.items;
    int count = contest->candidates.count;
    if (count)
        qsort(candidates, (size_t)count, sizeof *candidates, compare_estimates);
    bool keep_all = is_forced(judge, "all");
    for (int i = 0; i < count && !contest->is_forced; i++) {
        Candidate *candidate = &candidates[i];
        double estimate = candidate->config.estimate_us;
        double tactic_best = estimate;
        for (int better = i - 1; better >= 0; better--) {
            if (candidates[better].tactic == candidate->tactic) {
                candidate->rank++;
                tactic_best = candidates[better].config.estimate_us;
            }
        }
        // Each tactic's best is tried in any case, since the tactics that look better may all fail.
        candidate->may_win = keep_all || !candidate->rank ||
                             (candidate->rank < MOST_PER_TACTIC && estimate <= tactic_best * WITHIN_TACTIC &&
                              estimate <= candidates[0].config.estimate_us * BETWEEN_TACTICS);
    }
}

typedef struct {
    Candidate *candidate;
    double worth;
} Prospect;

static int compare_prospects(const void *left, const void *right) {
    const Prospect *a = left;
    const Prospect *b = right;
    return a->worth != b->worth ? (a->worth > b->worth ? -1 : 1) : compare_estimates(a->candidate, b->candidate);
}

// What a further candidate may save grows with its layers' time, and falls with its rank and its estimate.
static void economize(Contest *const *contests, int count) {
    Arena *scratch = arena_scratch();
    VEC(Prospect) prospects = {0};
    for (int i = 0; i < count; i++) {
        Candidate *candidates = contests[i]->candidates.items;
        for (int j = 0; j < contests[i]->candidates.count; j++) {
            Candidate *candidate = &candidates[j];
            if (!candidate->may_win || !candidate->rank || !candidate->tactic->build)
                continue;
            double best = candidates[0].config.estimate_us;
            double closeness = best > 0 ? best / candidate->config.estimate_us : 1;
            VEC_PUSH(scratch, &prospects,
                     (Prospect){candidate, contests[i]->uses * best * closeness / candidate->rank});
        }
    }
    int64_t allowed = max_i64(FURTHER_CANDIDATES, (int64_t)count * FURTHER_PER_GROUP);
    if (prospects.count > allowed)
        qsort(prospects.items, (size_t)prospects.count, sizeof(Prospect), compare_prospects);
    for (int64_t i = allowed; i < prospects.count; i++)
        prospects.items[i].candidate->may_win = false;
    arena_destroy(scratch);
}

typedef struct {
    const bool *is_unfit;
    bool found;
} UnfitSearch;

static void find_unfit(void *argument, const Atom *atom) {
    UnfitSearch *search = argument;
    search->found |= atom->kind == ATOM_SYMBOL && search->is_unfit[atom->symbol->id];
}

static bool can_be_tried(const Group *group, const Judge *judge) {
    for (int i = 0; i < group->n_symbols; i++)
        if (judge->is_unfit[group->symbols[i]->id])
            return false;
    UnfitSearch search = {judge->is_unfit};
    for (int port = 0; port < group->n_ports; port++)
        dim_visit(group->ports[port].offset, find_unfit, &search);
    for (int port = group->n_inputs; port < group->n_ports && !search.found; port++)
        if (dim_typical(shape_elements(&group->ports[port].node->shape)) > 0)
            return true;
    return false;
}

static void free_failures(void *resource) {
    const Contest *contest = resource;
    for (int i = 0; i < contest->candidates.count; i++)
        kiln_status_free(contest->candidates.items[i].failure);
}

static bool may_time(const Device *device) { return device->times_tactics && !device->is_absent; }

static bool may_enter(const Judge *judge, const Tactic *tactic) {
    const Device *device = judge->bench.device;
    const char *disabled = judge->bench.recipe->disabled;
    if (tactic->picks_for_parts && !is_forced(judge, tactic->name))
        for (int i = 0; i < device->n_tactics; i++)
            if (name_is_listed(disabled, device->tactics[i]->name) || is_forced(judge, device->tactics[i]->name))
                return false;
    return tactic->generic || !name_is_listed(disabled, tactic->name);
}

Contest *contest_create(Arena *arena, const Judge *judge, const Group *group, Bytes cache_key) {
    Device *device = judge->bench.device;
    Arena *own = arena_create(arena);
    Contest *contest = NEW(own, Contest);
    *contest = (Contest){.arena = own, .group = group, .cache_key = cache_key};
    arena_defer(own, free_failures, contest);
    Bytes faults = may_time(device) && !judge->forced ? cache_get(device->cache, own, FAULTS, cache_key) : (Bytes){0};
    if (group->kind == GROUP_PLUGIN)
        collect(contest, judge, &plugin_tactic, faults);
    for (int i = 0; i < device->n_tactics && group->kind != GROUP_PLUGIN; i++)
        if (may_enter(judge, device->tactics[i]))
            collect(contest, judge, device->tactics[i], faults);
    prune(contest, judge);
    return contest;
}

static void close_entries(Contest *contest, const Judge *judge) {
    const Device *device = judge->bench.device;
    const Group *group = contest->group;
    bool has_reference = false;
    int count = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        const Candidate *candidate = &contest->candidates.items[i];
        if (candidate->may_win || (candidate->tactic->generic && !has_reference)) {
            has_reference |= candidate->tactic->generic;
            contest->candidates.items[count++] = *candidate;
        }
    }
    contest->candidates.count = count;
    int contenders = group->kind == GROUP_CHAIN && !contest->is_forced; // a chain also contends with its parts
    for (int i = 0; i < count; i++)
        contenders += contest->candidates.items[i].may_win;
    contest->is_tried = count > (group->kind != GROUP_CHAIN) && !device->is_absent &&
                        (may_time(device) || judge->forced) && can_be_tried(group, judge);
    contest->is_timed = contest->is_tried && may_time(device) && contenders > 1;
    contest->n_eager = contest->is_tried ? count : (int)min_i64(count, 1);
    for (int i = 0; i < count; i++)
        contest->candidates.items[i].arena = arena_create(contest->arena);
}

void contests_close(Contest *const *contests, int count, const Judge *judge) {
    if (!judge->forced)
        economize(contests, count);
    for (int i = 0; i < count; i++)
        close_entries(contests[i], judge);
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

// Whether the candidate could be built and loaded.
static bool make_ready(const Contest *contest, Candidate *candidate, const Judge *judge) {
    candidate_build(contest, candidate, judge->bench.device);
    if (!candidate->failure && !candidate->kernel && !judge->bench.device->is_absent)
        CATCH(candidate->failure, load(contest, candidate, judge));
    return !candidate->failure;
}

// ---- Failures ----

static _Noreturn void fail_as(const Contest *contest, Candidate *candidate) {
    const char *config = config_label(contest->arena, candidate->tactic, &candidate->config);
    const char *group = group_label(contest->arena, contest->group);
    kiln_status failure = candidate->failure;
    candidate->failure = NULL;
    fail_with(status_prefix(failure, "%s failed for %s", config, group));
}

static _Noreturn void remember_fault(const Contest *contest, const Candidate *candidate, const Judge *judge) {
    Cache *cache = judge->bench.device->cache;
    Text faults = text_create(contest->arena);
    Bytes earlier = cache_get(cache, contest->arena, FAULTS, contest->cache_key);
    if (earlier.size)
        text_append(&faults, earlier.data, earlier.size);
    put_identity(&faults, candidate);
    cache_put(cache, FAULTS, contest->cache_key, record_bytes_of(&faults));
    bool kept = has_faulted(contest->arena, cache_get(cache, contest->arena, FAULTS, contest->cache_key), candidate);
    fail(KILN_DEVICE_FAULT, "%s faulted the device while it was tried for %s. %s. The fault was: %s",
         config_label(contest->arena, candidate->tactic, &candidate->config),
         group_label(contest->arena, contest->group),
         kept ? "It will be skipped from now on: build again, in a new process"
              : "The cache cannot keep that, so name the tactic in the option \"disable\" and build again",
         kiln_status_message(candidate->failure));
}

// Logs why a candidate is out, or fails if the build cannot go on.
static void drop(const Contest *contest, Candidate *candidate, const Judge *judge, kiln_log_level level) {
    kiln_code code = kiln_status_code(candidate->failure);
    if (code == KILN_DEVICE_FAULT && !candidate->tactic->generic && !judge->forced)
        remember_fault(contest, candidate, judge);
    // A tactic may decline late, but under KILN_TACTIC nothing else may go wrong.
    if (code == KILN_DEVICE_FAULT || (judge->forced && code != KILN_UNSUPPORTED))
        fail_as(contest, candidate);
    // Where estimates decide, a model always gets the same engine: a passing lack of memory must not make a slow one.
    if (code == KILN_OUT_OF_MEMORY && !judge->bench.device->times_tactics)
        fail_as(contest, candidate);
    log_message(judge->bench.device->log, level, "dropped %s for %s: %s",
                config_label(contest->arena, candidate->tactic, &candidate->config),
                group_label(contest->arena, contest->group), kiln_status_message(candidate->failure));
}

// ---- Choosing ----

static const Choice *choice_of_part(const Contest *contest, const Judge *judge, int part) {
    return choices_find(judge->choices, choice_key(contest->group->parts[part]));
}

// The first candidate that builds and loads. NULL if there is none.
static Candidate *first_ready(Contest *contest, const Judge *judge, bool generic) {
    for (int i = 0; i < contest->candidates.count; i++) {
        Candidate *candidate = &contest->candidates.items[i];
        if (generic ? !candidate->tactic->generic : !candidate->may_win)
            continue;
        if (make_ready(contest, candidate, judge))
            return candidate;
        drop(contest, candidate, judge, KILN_LOG_INFO);
    }
    return NULL;
}

static Candidate *generic_candidate(Contest *contest, const Judge *judge) {
    Candidate *ready = first_ready(contest, judge, true);
    if (ready || contest->group->kind == GROUP_CHAIN)
        return ready;
    for (int i = 0; i < contest->candidates.count; i++)
        if (contest->candidates.items[i].tactic->generic)
            fail_as(contest, &contest->candidates.items[i]);
    fail(KILN_UNSUPPORTED, "no tactic on %s runs %s", judge->bench.device->name,
         group_label(contest->arena, contest->group));
}

typedef struct {
    Contest *contest;
    Trial *trial;
    const Candidate *reference; // NULL for a chain
    double best_us;
    const char *problem; // with the results of the last candidate
} Race;

static void examine(Race *race, Candidate *candidate) {
    race->problem = candidate == race->reference ? NULL : trial_check(race->trial, candidate->kernel);
    if (race->problem)
        fail(KILN_INTERNAL, "%s", race->problem);
    candidate->time_us = candidate->config.estimate_us;
    if (!race->contest->is_timed || !candidate->may_win)
        return;
    candidate->time_us = trial_time(race->trial, candidate->kernel, 0);
    if (candidate->time_us < race->best_us * HOPELESS + LAUNCH_OVERHEAD_US)
        candidate->time_us = trial_time(race->trial, candidate->kernel, FIRST_BUDGET_US);
    race->best_us = fmin(race->best_us, candidate->time_us);
}

static int compare_times(const void *left, const void *right) {
    const Candidate *a = *(Candidate *const *)left;
    const Candidate *b = *(Candidate *const *)right;
    double a_us = a->time_us * (1 + a->tactic->handicap), b_us = b->time_us * (1 + b->tactic->handicap);
    return a_us != b_us ? (a_us < b_us ? -1 : 1) : compare_estimates(a, b);
}

static Candidate *run_race(Race *race, Judge *judge) {
    Contest *contest = race->contest;
    Candidate **passed = NEW_ARRAY(contest->arena, Candidate *, contest->candidates.count);
    int count = 0;
    bool any_wrong = false;
    for (int i = 0; i < contest->candidates.count; i++) {
        Candidate *candidate = &contest->candidates.items[i];
        race->problem = NULL;
        if (make_ready(contest, candidate, judge))
            CATCH(candidate->failure, examine(race, candidate));
        if (candidate->failure)
            drop(contest, candidate, judge, race->problem ? KILN_LOG_WARNING : KILN_LOG_INFO);
        else if (candidate->may_win)
            passed[count++] = candidate;
        if (race->problem) {
            judge->first_wrong = judge->first_wrong ? judge->first_wrong : candidate->tactic;
            judge->several_wrong_tactics |= judge->first_wrong != candidate->tactic;
            any_wrong = true;
        }
    }
    judge->wrong_groups += any_wrong;
    qsort((void *)passed, (size_t)count, sizeof(Candidate *), compare_times);

    int finalists = 0;
    while (finalists < count && finalists < FINALISTS && passed[finalists]->time_us <= race->best_us * FINALIST_MARGIN)
        finalists++;
    if (contest->is_timed && finalists > 1) {
        for (int i = 0; i < finalists; i++)
            passed[i]->time_us = trial_time(race->trial, passed[i]->kernel, FINAL_BUDGET_US);
        qsort((void *)passed, (size_t)finalists, sizeof(Candidate *), compare_times);
    }
    return count ? passed[0] : NULL;
}

// Without memory for a trial nothing can be checked, so the generic tactic has to do, and the choice is not cached.
static Candidate *try_candidates(Contest *contest, Judge *judge, double *parts_us) {
    const Group *group = contest->group;
    Candidate *generic = generic_candidate(contest, judge);
    Arena *scratch = arena_scratch();
    const Kernel **reference = NEW_ARRAY(scratch, const Kernel *, group->n_parts + 1);
    for (int i = 0; i < group->n_parts; i++)
        reference[i] = choice_of_part(contest, judge, i)->kernel;
    if (group->kind != GROUP_CHAIN)
        reference[0] = generic->kernel;

    Race race = {.contest = contest, .reference = generic, .best_us = INFINITY};
    const char *label = group_label(scratch, group);
    kiln_status status;
    CATCH(status, race.trial = trial_create(scratch, &judge->bench, group, reference));
    if (status && kiln_status_code(status) != KILN_OUT_OF_MEMORY)
        fail_with(status_prefix(status, "while running the reference for %s", label));
    Candidate *winner = NULL;
    if (status) {
        log_message(judge->bench.device->log, KILN_LOG_WARNING, "%s is not tuned: %s", label,
                    kiln_status_message(status));
        kiln_status_free(status);
        contest->is_tried = contest->is_timed = false;
    } else {
        winner = run_race(&race, judge);
        if (winner && group->kind == GROUP_CHAIN && contest->is_timed)
            *parts_us = trial_time(race.trial, NULL, FINAL_BUDGET_US);
    }
    arena_destroy(scratch);
    return winner ? winner : generic;
}

static void log_contest(const Contest *contest, const Judge *judge, const Candidate *winner, double parts_us) {
    const Log *log = judge->bench.device->log;
    if (!log_wants(log, KILN_LOG_VERBOSE) || contest->candidates.count <= (contest->group->kind != GROUP_CHAIN))
        return;
    Text text = text_create(contest->arena);
    text_format(&text, "tactics for ");
    group_print(&text, contest->group, NULL);
    for (int i = 0; i < contest->candidates.count; i++) {
        const Candidate *candidate = &contest->candidates.items[i];
        text_format(&text, "\n  %c ", candidate == winner ? '*' : ' ');
        if (contest->is_timed && candidate->may_win && !candidate->failure)
            text_format(&text, "%9.2f us", candidate->time_us);
        else
            text_format(&text, "%12s", candidate->failure ? "failed" : "not timed");
        text_format(&text, "  estimate %9.2f us  #%-2d %s", candidate->config.estimate_us, candidate->number,
                    config_label(contest->arena, candidate->tactic, &candidate->config));
        if (candidate->failure)
            text_format(&text, ": %s", kiln_status_message(candidate->failure));
    }
    if (contest->group->kind == GROUP_CHAIN)
        text_format(&text, "\n  %c %9.2f us  its parts in turn", winner ? ' ' : '*', parts_us);
    log_message(log, KILN_LOG_VERBOSE, "%s", text.data);
}

Choice *contest_decide(Contest *contest, Judge *judge) {
    const Group *group = contest->group;
    double parts_us = 0;
    for (int i = 0; i < group->n_parts; i++)
        parts_us += choice_of_part(contest, judge, i)->config.estimate_us;
    Candidate *winner =
        contest->is_tried ? try_candidates(contest, judge, &parts_us) : first_ready(contest, judge, false);
    if (!winner)
        winner = generic_candidate(contest, judge);

    Choice choice = {.key = choice_key(group), .tactic = "", .is_ready = true, .is_chain = group->kind == GROUP_CHAIN};
    if (winner) {
        choice.is_timed = contest->is_timed && winner->may_win;
        choice.time_us = choice.is_timed ? winner->time_us : winner->config.estimate_us;
        choice.gain_us = contest->is_forced ? FORCED_GAIN_US * group->n_parts : parts_us - choice.time_us;
        if (choice.is_chain && choice.gain_us <= LEAST_CHAIN_GAIN * parts_us)
            winner = NULL;
    }
    log_contest(contest, judge, winner, parts_us);
    if (winner) {
        Arena *lasting = judge->choices->arena;
        choice.tactic = winner->tactic->name;
        choice.config = winner->config;
        choice.kernel = winner->kernel;
        if (winner->built.size)
            choice.built = (Bytes){arena_copy(lasting, winner->built.data, winner->built.size), winner->built.size};
        if (winner->kernel)
            arena_adopt(lasting, winner->kernel->arena);
    }
    return choices_add(judge->choices, &choice);
}
