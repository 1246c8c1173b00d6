// kiln doctor
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"

#include <kiln/doctor.h>
#include <stdio.h>

static const Flag flags[] = {{"--memtest", NULL, "also test all of the GPU's free memory"},
                             {"--device", "DEVICE", "cuda:N to look at one GPU; cuda to insist on a GPU"},
                             {0}};

static int print(void *user, const void *data, size_t size) {
    (void)user;
    clear_progress();
    return fputs(make_printable(copy_text(data, (const char *)data + size), "\n\t"), stdout) < 0 || fflush(stdout) != 0;
}

static void doctor(const Arguments *arguments) {
    if (arguments->operands.count)
        die_of_usage("doctor takes no file, but was given %s", arguments->operands.items[0]);
    kiln_options *options = new_options(false);
    const char *device = flag_value(arguments, "--device");
    if (device)
        set_from_flag(options, "--device", "device", device);
    kiln_status health = kiln_doctor(options, print, NULL);
    // A GPU that has just failed its self-test is the one whose memory most needs testing.
    if (flag_value(arguments, "--memtest") && kiln_status_code(health) != KILN_NO_DEVICE)
        check(kiln_memtest(options, print, NULL));
    check(health);
}

const Command doctor_command = {
    "doctor", "", "Check the GPU, its driver, its libraries and its memory", {flags}, doctor};
