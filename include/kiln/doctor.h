/* Finding out whether a machine is fit to run engines. Nothing here changes a setting of the GPU.
 *
 * Both calls hand their report to `write` as lines of text, which are for people and may change. Of the options, which
 * may be NULL, they use "device", the log and the progress callback. They keep nothing once they return. */
#ifndef KILN_DOCTOR_H
#define KILN_DOCTOR_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Reports the CPU, the driver, and each GPU with its libraries, its memory errors and a short self-test.
 * After the report, it fails if a GPU is unfit, or if there is none and "device" asks for one. */
KILN_API kiln_status kiln_doctor(const kiln_options *options, kiln_write_fn write, void *user);

/* Tests all of a GPU's free memory. After listing bad addresses and their bits, it fails with KILN_DEVICE_FAULT. */
KILN_API kiln_status kiln_memtest(const kiln_options *options, kiln_write_fn write, void *user);

#ifdef __cplusplus
}
#endif
#endif
