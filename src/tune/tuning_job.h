// The candidates for one group, and how the best is found.
#pragma once

#include "tune/check_shapes.h"
#include "tune/choice.h"
#include "tune/harness.h"

typedef struct {
    const Tactic *tactic;
    Config config;
    int rank;      // how many of its tactic's proposals have better estimates
    bool may_win;  // if not, it is here as the reference
    bool is_built; // or has failed to build
    Arena *arena;  // its own, so that it can be built on any thread
    Bytes built;
    kiln_status failure;
    Kernel *kernel;
    double time_us;
} Candidate;

// A choice that was made just now, with the candidates that came close enough to be faster among other layers.
typedef struct {
    Choice *choice;
    VEC(Candidate) rivals;
    Bytes cache_key;       // empty if the choice is not cached
    const char *absentees; // as in its TuningJob
} Contest;

// What all the tuning jobs of a build share.
typedef struct {
    Arena *arena;
    HarnessSetup setup;
    Choices *choices;
    // From KILN_TACTIC: tactics to use wherever they apply, and then no candidate may fail. NULL for ordinary builds.
    const char *forced;
    CheckShapes shapes;
    bool exact;    // fail rather than decide anything anew
    int n_decided; // groups that the saved choices did not cover
    // The saved choices have never run. Each has a job of its own, against nothing but its reference.
    bool checks_choices;
    VEC(Contest) contests;
    // Signs of faulty hardware.
    const Tactic *first_wrong;
    int wrong_groups; // in which some candidate gave wrong results
    bool several_wrong_tactics;
} Tuner;

typedef struct {
    Arena *arena;
    const Group *group;
    const Kernel *sibling; // the original group's, whose weights the winner must share; or NULL
    Bytes cache_key;
    int uses; // layers with this group
    VEC(Candidate) candidates;
    VEC(Candidate *) rivals; // those that nearly won, and passed the same checks
    int n_eager;             // the first ones are built ahead; the others only if those fail
    bool is_tried;           // candidates are run and checked; else the lowest estimate wins
    bool is_timed;           // they are timed too, since more than one may win
    bool is_forced;          // KILN_TACTIC names one of them, or it only checks a saved choice
    Text absentees;          // the tactics that lacked a library, with commas between
} TuningJob;

// Gathers the tactics' proposals, in an arena of its own under `arena`. `cache_key` must last as long.
TuningJob *job_create(Arena *arena, const Tuner *tuner, const Group *group, Bytes cache_key);
// Shares the effort of compiling among the tuning jobs of a build, and settles their candidates.
void jobs_close(TuningJob *const *jobs, int count, const Tuner *tuner);
// Safe from any thread, and never fails: a failure is kept in the candidate.
void candidate_build(const TuningJob *job, Candidate *candidate, Device *device);
// Adds the winner to the tuner's choices. The parts of a chain must have been decided.
Choice *job_decide(TuningJob *job, Tuner *tuner);
