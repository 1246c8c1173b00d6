// Digests, keys, and expressions whose hashes collide.
#include "check.h"

#include "ir/dim.h"

static bool has_digest(const void *data, size_t size, const char *hex) {
    return !strcmp(digest_text(digest_bytes(data, size)).text, hex);
}

// The values are those of Python's hashlib.blake2b(digest_size=16).
static void test_digests_are_blake2b(void) {
    unsigned char counting[300];
    for (int i = 0; i < COUNT(counting); i++)
        counting[i] = (unsigned char)i;
    CHECK(has_digest(NULL, 0, "cae66941d9efbd404e4d88758ea67670"));
    CHECK(has_digest(counting, 3, "a75c0b0d97360c1ba783496eb6a0395a"));
    CHECK(has_digest(counting, 128, "a74787004ef589e31149183900d0294a"));
    CHECK(has_digest(counting, 300, "15f53a13900056879b859fc1bcea544d"));
}

static void test_a_key_grows(void) {
    uint64_t words[5 * KEY_INLINE_WORDS];
    Key key = {0};
    for (int i = 0; i < COUNT(words); i++)
        key_put(&key, words[i] = (uint64_t)i * 7);
    CHECK(key_size(&key) == sizeof words && !memcmp(key_data(&key), words, sizeof words));
    key_end(&key);
}

static Digest digest_of_strings(const char *first, const char *second) {
    Key key = {0};
    key_put_string(&key, first);
    key_put_string(&key, second);
    return key_digest(&key);
}

static void test_strings_do_not_run_together(void) {
    CHECK(digest_same(digest_of_strings("ab", "c"), digest_of_strings("ab", "c")));
    CHECK(!digest_same(digest_of_strings("ab", "c"), digest_of_strings("a", "bc")));
    CHECK(!digest_same(digest_of_strings("abc", ""), digest_of_strings("", "abc")));
}

// What hash_word adds its word to.
static uint64_t spread(uint64_t seed) { return (seed ^ (seed >> 29)) * 0x9e3779b97f4a7c15U; }

static bool same_key(Dim a, Dim b) { return digest_same(dim_key(a).poly, dim_key(b).poly); }

static void test_colliding_expressions_differ(void) {
    DimPool *pool = dim_pool_create(arena_scratch());
    Symbol symbols[] = {{0, "m", 0, 1}, {1, "n", 0, 1}};
    const Dim m = dim_symbol(pool, &symbols[0]), n = dim_symbol(pool, &symbols[1]);
    const Dim a = dim_add(m, n);
    // The second coefficient makes up for the change to the first.
    const Dim first = (Dim){0, a.poly->terms[0].factors[0]->alone}, doubled = dim_times(first, 2);
    const int64_t coefficient = (int64_t)(spread(first.poly->hash) + 1 - spread(doubled.poly->hash));
    const Dim b = dim_add(doubled, dim_times(dim_sub(a, first), coefficient));
    CHECK(a.poly->hash == b.poly->hash);
    CHECK(!dim_same(a, b) && !same_key(a, b));
    CHECK(dim_same(a, dim_add(n, m)) && same_key(a, dim_add(n, m)));

    const Dim x = dim_equals(a, dim_of(1)), y = dim_equals(b, dim_of(1));
    CHECK(dim_eval(dim_sub(x, y), (int64_t[]){first.poly == m.poly, first.poly == n.poly}, NULL) == 1);
}

int main(void) {
    RUN(test_digests_are_blake2b);
    RUN(test_a_key_grows);
    RUN(test_strings_do_not_run_together);
    RUN(test_colliding_expressions_differ);
    return 0;
}
