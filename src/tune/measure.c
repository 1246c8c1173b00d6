// Running a contest's candidates against each other on a trial.
#include "tune/candidate.h"

#include <math.h>
#include <stdlib.h>

// Every candidate gets a short look, and the few that come close get a longer one.
static const double FIRST_BUDGET_US = 600, FINAL_BUDGET_US = 2500, FINALIST_MARGIN = 1.12;
enum { FINALISTS = 4 };
// One launch tells that a candidate is hopeless if it takes this many times the best, plus the host's overhead, which a
// library on a busy host makes large.
static const double HOPELESS = 2, LAUNCH_OVERHEAD_US = 400;

typedef struct {
    Contest *contest;
    Trial *trial;
    const Candidate *reference;
    double best_us;
    const char *problem; // with the results of the last candidate
    bool has_wrong;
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
    return a_us != b_us ? (a_us < b_us ? -1 : 1) : candidates_by_estimate(a, b);
}

static void examine_elsewhere(Race *race, const Judge *judge, const Candidate *candidate) {
    for (TrialShape shape = 0; shape < TRIAL_SHAPES && candidate != race->reference; shape++) {
        const int64_t *symbols = judge->other_shapes[shape];
        if (trial_symbols_suit(race->contest->group, symbols) &&
            (race->problem = trial_check_at(race->trial, candidate->kernel, symbols)))
            fail(KILN_INTERNAL, "at a %s shape, %s", shape == TRIAL_LEAST ? "least" : "ragged", race->problem);
    }
}

// Returns whether the candidate is still in the race.
static bool note_outcome(Race *race, Judge *judge, Candidate *candidate) {
    if (candidate->failure)
        candidate_drop(race->contest, candidate, judge, race->problem ? KILN_LOG_WARNING : KILN_LOG_INFO);
    if (race->problem) {
        judge->first_wrong = judge->first_wrong ? judge->first_wrong : candidate->tactic;
        judge->several_wrong_tactics |= judge->first_wrong != candidate->tactic;
        judge->wrong_groups += !race->has_wrong;
        race->has_wrong = true;
    }
    race->problem = NULL;
    return !candidate->failure;
}

static Candidate *run(Race *race, Judge *judge) {
    Contest *contest = race->contest;
    Candidate **passed = NEW_ARRAY(contest->arena, Candidate *, contest->candidates.count);
    int count = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        Candidate *candidate = &contest->candidates.items[i];
        if (candidate_make_ready(contest, candidate, judge))
            CATCH(candidate->failure, examine(race, candidate));
        if (note_outcome(race, judge, candidate) && candidate->may_win)
            passed[count++] = candidate;
    }
    qsort((void *)passed, (size_t)count, sizeof(Candidate *), compare_times);

    int finalists = 0;
    while (finalists < count && finalists < FINALISTS && passed[finalists]->time_us <= race->best_us * FINALIST_MARGIN)
        finalists++;
    if (contest->is_timed && finalists > 1) {
        for (int i = 0; i < finalists; i++)
            passed[i]->time_us = trial_time(race->trial, passed[i]->kernel, FINAL_BUDGET_US);
        qsort((void *)passed, (size_t)finalists, sizeof(Candidate *), compare_times);
    }
    for (volatile int i = 0; i < count; i++) {
        CATCH(passed[i]->failure, examine_elsewhere(race, judge, passed[i]));
        if (note_outcome(race, judge, passed[i]))
            return passed[i];
    }
    return NULL;
}

Candidate *race_run(Contest *contest, Judge *judge, Trial *trial, const Candidate *reference) {
    return run(&(Race){contest, trial, reference, .best_us = INFINITY}, judge);
}

double race_time_reference(Trial *trial) { return trial_time(trial, NULL, FINAL_BUDGET_US); }
