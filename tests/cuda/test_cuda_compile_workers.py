"""Kernels are compiled in processes of their own, and in Kiln's where those fail: on the test double."""

import os
import re
import select
import signal
from contextlib import suppress

import pytest
from helpers import BUILD, make_model, node
from test_cuda_host import X, compile_library, on_double, run_and_check

pytestmark = [
    pytest.mark.skipif(not (BUILD / "double/libcuda.so.1").exists(), reason="the test double is not built"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core has no use for workers"),
]

# The double's NVRTC, but it notes which process compiles, and a worker does as TROUBLE says.
SPY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static int is_worker(void) {
    char name[16];
    prctl(PR_GET_NAME, name);
    return !strcmp(name, "kiln-nvrtc");
}
static int has_trouble(const char *name) { return is_worker() && !strcmp(getenv("TROUBLE"), name); }

static pid_t build;

int nvrtcVersion(int *major, int *minor) {
    build = build ? build : getppid();
    if (has_trouble("cannot start"))
        _exit(1);
    *major = 13, *minor = has_trouble("other version");
    return 0;
}

int nvrtcCompileProgram(void *program, int count, void *options) {
    if (has_trouble("killed") || has_trouble("interrupted"))
        raise(has_trouble("killed") ? SIGKILL : SIGINT);
    if (has_trouble("crashes"))
        raise(SIGSEGV);
    FILE *notes = fopen(getenv("NOTES"), "a");
    fprintf(notes, "%s %d\n", is_worker() ? "worker" : "kiln", getpid());
    fclose(notes);
    if (has_trouble("orphaned")) {
        if (getppid() == build)
            kill(build, SIGKILL);
        sleep(60);
    }
    int (*compile)(void *, int, void *) = dlsym(dlopen(DOUBLE, RTLD_LAZY), "nvrtcCompileProgram");
    return has_trouble("refuses") ? 6 : compile(program, count, options);
}
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.onnx").write_bytes(make_model([node("Neg", "x")], {"x": X}))
    return tmp_path / "m.onnx"


@pytest.fixture
def spied(tmp_path):
    """The options of a run whose compiler is the spy."""
    double = BUILD / "double/libcuda.so.1"
    (tmp_path / "libcuda.so.1").symlink_to(double)
    flags = f'-DDOUBLE="{double}"', "-xnone", f"-Wl,--no-as-needed,-rpath,{double.parent}", double, "-ldl"
    compile_library(tmp_path / "libnvrtc.so.13", SPY, *flags)
    variables = {"KILN_CACHE_DIR": str(tmp_path / "cache"), "NOTES": str(tmp_path / "notes"), "TROUBLE": ""}
    return {"libraries": tmp_path, "variables": variables}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, "worker"),
        ({"TROUBLE": "interrupted"}, "worker"),
        ({"TROUBLE": "cannot start"}, "kiln"),
        ({"TROUBLE": "other version"}, "kiln"),
        ({"TROUBLE": "killed"}, "kiln"),
        ({"KILN_CUDA_WORKERS": "0"}, "kiln"),
    ],
)
def test_where_kernels_are_compiled(model, tmp_path, spied, variables, place):
    spied["variables"] |= variables
    assert not run_and_check(model, tmp_path, **spied).stderr
    notes = re.findall(r"(\w+) (\d+)", (tmp_path / "notes").read_text())
    assert {name for name, _ in notes} == {place}
    assert not any(os.path.exists(f"/proc/{process}") for _, process in notes)


def test_a_workers_failure_is_reported(model, tmp_path, spied):
    spied["variables"]["TROUBLE"] = "refuses"
    failed = on_double("build", model, "-o", tmp_path / "engine", "--device", "cuda", status=1, **spied)
    assert "map/map.cu does not compile (NVRTC_ERROR_COMPILATION)" in failed.stderr


def test_a_compiler_that_crashes_is_not_run_again_in_the_application(model, tmp_path, spied):
    spied["variables"]["TROUBLE"] = "crashes"
    failed = on_double("build", model, "-o", tmp_path / "engine", "--device", "cuda", status=1, **spied)
    assert "map/map.cu does not compile: NVRTC crashed on it" in failed.stderr
    assert not (tmp_path / "notes").exists()


def test_workers_end_with_a_build_that_is_killed(model, tmp_path, spied):
    spied["variables"]["TROUBLE"] = "orphaned"
    on_double("build", model, "-o", tmp_path / "engine", "--device", "cuda", status=-signal.SIGKILL, **spied)
    for process in re.findall(r"worker (\d+)", (tmp_path / "notes").read_text()):
        with suppress(ProcessLookupError), open(os.pidfd_open(int(process))) as ended:
            assert select.select([ended], [], [], 20)[0]
