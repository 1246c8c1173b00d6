/* Generation: a language model makes tokens, one after another, for a batch of prompts.
 *
 *     kiln_generator_start(generator, count, prompts);
 *     for (int unfinished = count; unfinished;)
 *         kiln_generator_next(generator, tokens, &unfinished);
 *
 * A generator belongs to one thread at a time. */
#ifndef KILN_GENERATE_H
#define KILN_GENERATE_H

#include <kiln/precision.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_generator kiln_generator;

#define KILN_NO_TOKEN (-1)

/* `path` is an exporter's folder, or the decoder's ONNX file in one. Fails, naming them, if the model has inputs that
 * Kiln cannot supply.
 *
 * The first kiln_generator_start builds the engine, and a later one builds it again if it has more prompts or needs
 * more room; for that the files must still be there. `options` may be NULL. They are copied, and their callbacks serve
 * those builds. */
KILN_API kiln_status kiln_generator_create(const char *path, const kiln_options *options, kiln_generator **generator);
/* For a decoder without an encoder. It has no end tokens, since no folder gives them. */
KILN_API kiln_status kiln_generator_create_from_memory(const void *model, size_t size, const kiln_options *options,
                                                       kiln_generator **generator);
KILN_API void kiln_generator_destroy(kiln_generator *generator);

/* Sets one option from text, for the generations that start later. NULL puts back the default.
 *   "max-length"   the room for a prompt and its new tokens. By default 4096, or more when a generation needs it, up to
 *                  the model's own limit.
 *   "max-tokens"   the most new tokens for each prompt; by default, as many as there is room for
 *   "temperature"  0 (the default) takes the best token; above that, tokens are sampled
 *   "top-k"        samples among the k best tokens; 0 (the default) for all
 *   "top-p"        and among the fewest best tokens that have this much probability; 1 by default
 *   "seed"         the same seed gives the same samples; by default, each generation has a new one
 *   "stop"         the tokens that end a sequence, with commas between; by default, the model's own
 *   "start"        likewise, the tokens that an encoder-decoder's decoder begins with */
KILN_API kiln_status kiln_generator_set(kiln_generator *generator, const char *name, const char *value);

/* Begins a generation, and ends any earlier one. A prompt is a vector of token ids, of any length and integer type. An
 * encoder-decoder's prompts go to its encoder, and may be features instead. Their names are not used. */
KILN_API kiln_status kiln_generator_start(kiln_generator *generator, int count, const kiln_tensor *prompts);
/* Takes one step, and gives each prompt's next token. That is KILN_NO_TOKEN once its sequence has ended, and while a
 * long prompt is still being read. An end token is given like any other. `unfinished` counts the sequences that go on.
 * A GPU is at work on the following step when this returns. A failure ends the generation. */
KILN_API kiln_status kiln_generator_next(kiln_generator *generator, int64_t *tokens, int *unfinished);

/* The engine that takes a step, to describe or inspect until the next kiln_generator_start. NULL before the first. */
KILN_API const kiln_engine *kiln_generator_engine(const kiln_generator *generator);

#ifdef __cplusplus
}
#endif
#endif
