// Which axes of a loop nest's domain become the planes, rows and columns of its tiles.
#pragma once

#include "base/arena.h"
#include "fuse/formula.h"

typedef enum { ROLE_PLANE, ROLE_ROW, ROLE_COLUMN, ROLES } Role;

typedef struct {
    int axes[ROLES][MAX_RANK]; // outermost first; axes of size 1 are left out
    int count[ROLES];
    bool reduced[ROLES]; // a role's axes are all reduced or all kept, and the planes' are kept
    bool transposes;     // some tensor is contiguous along the rows, so tiles should be squarish
} Roles;

// `formula` is written at the point `at`, which has a variable for each axis. Where it is NULL, as is fine for a
// small domain, the axes stay in order.
Roles roles_choose(const Shape *domain, Axes reduced, bool has_folds, const Formula *formula, const Dim *at);
Dim role_extent(const Roles *roles, const Shape *domain, Role role);
// Sets the coordinates of a role's axes from its variable.
void role_split(const Roles *roles, const Shape *domain, Role role, Dim variable, Dim *at);
