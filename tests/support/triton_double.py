"""A test double of Triton's side of the backend interface, which can hand the backend any batch in any memory."""

import ctypes
import itertools
import json
import re
import subprocess
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
from helpers import BUILD, ROOT

import kilnrt

HEADER = ROOT / "integrations/triton/triton_api.h"
CONSTANTS = {name: int(value) for name, value in re.findall(r"(TRITON\w+) = (\d+)", HEADER.read_text())}
HOST = None  # in place of a GPU's number
TYPES = {"float32": "FP32", "int64": "INT64"}
# Each call is resolved, when the backend is loaded, to the function that Python has put in its slot.
FORWARDERS = """
#define TRITON_DECLARE(...)
#include "triton_api.h"
#define FORWARD(result, name, parameters) void *name##_slot; static void *name##_find(void) { return name##_slot; } \\
    void name(void) __attribute__((ifunc(#name "_find")));
TRITON_CALLS(FORWARD)
"""


def put(address, kind, value):
    if address:
        kind.from_address(address).value = value


def text_at(address):
    return ctypes.string_at(address).decode()


def type_code(dtype):
    return CONSTANTS[f"TRITONSERVER_TYPE_{TYPES[np.dtype(dtype).name]}"]


class Memory:
    """Bytes on the host or on a GPU."""

    library = ctypes.CDLL(str(BUILD / "libkiln.so"))

    def __init__(self, data, gpu):
        self.size, self.gpu = len(data), gpu
        self.host = np.frombuffer(bytearray(data), np.uint8)
        self.address = self.host.ctypes.data
        if gpu is not HOST:
            address = c_void_p()
            assert not self.library.kiln_gpu_allocate(gpu, c_uint64(self.size or 1), ctypes.byref(address))
            self.address = address.value
            self._copy(self.address, self.host.ctypes.data)

    def _copy(self, to, source):
        assert not self.library.kiln_gpu_copy(self.gpu, c_void_p(to), c_void_p(source), c_uint64(self.size), None)
        assert not self.library.kiln_gpu_stream_synchronize(self.gpu, None)

    def read(self):
        if self.gpu is not HOST:
            self._copy(self.host.ctypes.data, self.address)
        return self.host

    def describe(self, data, kind, number):
        put(data, c_void_p, self.address)
        put(kind, c_uint32, CONSTANTS["TRITONSERVER_MEMORY_CPU" if self.gpu is HOST else "TRITONSERVER_MEMORY_GPU"])
        put(number, c_int64, self.gpu or 0)

    def __del__(self):
        if self.gpu is not HOST:
            self.library.kiln_gpu_free(self.gpu, c_void_p(self.address))


class Request:
    """Its inputs come in `pieces` on `gpu`, where its outputs go too. Afterwards it has `results` or an `error`."""

    def __init__(self, inputs, outputs=("y",), gpu=HOST, pieces=1, is_cancelled=False):
        self.wanted, self.gpu, self.is_cancelled = outputs, gpu, is_cancelled
        self.inputs = {
            name: SimpleNamespace(
                dtype=array.dtype,
                shape=np.array(array.shape, np.int64),
                pieces=[Memory(part.tobytes(), gpu) for part in np.array_split(array.reshape(-1), pieces)],
            )
            for name, array in inputs.items()
        }
        self.outputs, self.results, self.error, self.events = {}, None, None, []

    def allocate(self, size):
        return Memory(b"\xff" * size, self.gpu)


class Server:
    """A handle is a key of `objects`. `failing` is a call that is to fail, and how many of its uses pass first."""

    def __init__(self, folder):
        self.objects, self.numbers, self.owned = {}, itertools.count(1), set()
        self.failing, self.log, self.batches, self.crashes = None, [], [], []
        compiler = ["cc", "-shared", "-fPIC", "-w", "-I", HEADER.parent, "-xc", "-", "-o", folder / "server.so"]
        subprocess.run(compiler, input=FORWARDERS, text=True, check=True)
        forwarders = ctypes.CDLL(str(folder / "server.so"), ctypes.RTLD_GLOBAL)
        calls = HEADER.read_text().partition("#define TRITON_ENTRIES")[0]
        self.calls = {}
        for name, parameters in re.findall(r"X\([^,()]+,[\s\\]*(\w+),[\s\\]*\(([^)]*)\)", calls):
            kinds = [c_uint64 if re.search(r"\*|64_t|size_t", each) else c_uint32 for each in parameters.split(",")]
            self.calls[name] = ctypes.CFUNCTYPE(c_uint64, *kinds)(self._callback(name))
            c_void_p.in_dll(forwarders, f"{name}_slot").value = ctypes.cast(self.calls[name], c_void_p).value
        self.backend = ctypes.CDLL(f"{kilnrt.triton_backend_dir()}/kiln/libtriton_kiln.so")
        self.call("Initialize", self)

    def _callback(self, name):
        method = getattr(self, name.partition("_")[2])

        def callback(*arguments):
            if self.failing and self.failing[0] == name:
                self.failing = (name, self.failing[1] - 1) if self.failing[1] else None
                if not self.failing:
                    return self.own("the server failed")
            try:
                return method(*arguments) or 0
            except Exception as error:  # ctypes would only print it
                self.crashes.append(error)
                return self.own(repr(error))

        return callback

    def handle(self, thing):
        self.objects[number := next(self.numbers)] = thing
        return number

    def own(self, thing):
        """A handle that the backend has to delete."""
        self.owned.add(number := self.handle(thing))
        return number

    def text(self, string):
        return ctypes.cast(c_char_p(self.objects[self.handle(string.encode())]), c_void_p).value

    def call(self, name, thing, *arguments):
        entry = getattr(self.backend, f"TRITONBACKEND_{name}")
        entry.restype = c_uint64
        error = entry(c_uint64(self.handle(thing)), *arguments)
        assert not self.crashes
        if error:
            self.ErrorDelete(error)
            raise RuntimeError(self.objects[error])

    def execute(self, instance, requests):
        """Returns the rows of each run."""
        self.batches = []
        handles = (c_uint64 * len(requests))(*map(self.handle, requests))
        self.call("ModelInstanceExecute", instance, handles, len(requests))
        return self.batches

    # ---- The calls of the backend ----

    def ErrorNew(self, _code, text):
        return self.own(text_at(text))

    def ErrorDelete(self, error):
        self.owned.remove(error)

    MessageDelete = ErrorDelete

    def ErrorCode(self, _error):
        return CONSTANTS["TRITONSERVER_ERROR_INTERNAL"]

    def ErrorMessage(self, error):
        return self.text(self.objects[error])

    def LogIsEnabled(self, _level):
        return False

    def LogMessage(self, _level, _file, _line, text):
        self.log.append(text_at(text))

    def MessageNewFromSerializedJson(self, message, text, size):
        put(message, c_uint64, self.own(json.loads(ctypes.string_at(text, size))))

    def MessageSerializeToJson(self, message, text, size):
        put(text, c_void_p, self.text(serialized := json.dumps(self.objects[message])))
        put(size, c_uint64, len(serialized))

    def ApiVersion(self, major, minor):
        put(major, c_uint32, 1)
        put(minor, c_uint32, 19)

    def BackendConfig(self, _backend, message):
        put(message, c_uint64, self.handle({"cmdline": {"default-max-batch-size": "4"}}))

    def ModelBackend(self, _model, backend):
        put(backend, c_uint64, self.handle(self))

    def ModelName(self, _model, name):
        put(name, c_void_p, self.text("m"))

    def ModelVersion(self, _model, version):
        put(version, c_uint64, 1)

    def ModelRepository(self, model, _kind, folder):
        put(folder, c_void_p, self.text(str(self.objects[model].folder)))

    def ModelConfig(self, model, _format, message):
        put(message, c_uint64, self.own(self.objects[model].config))

    def ModelAutoCompleteConfig(self, _model, allowed):
        put(allowed, c_bool, True)

    def ModelSetConfig(self, model, _format, message):
        self.objects[model].config |= self.objects[message]

    def ModelState(self, owner, state):
        put(state, c_void_p, self.objects[owner].state)

    def ModelSetState(self, owner, state):
        self.objects[owner].state = state

    ModelInstanceState, ModelInstanceSetState = ModelState, ModelSetState

    def ModelInstanceModel(self, instance, model):
        put(model, c_uint64, self.handle(self.objects[instance].model))

    def ModelInstanceKind(self, instance, kind):
        name = "CPU" if self.objects[instance].gpu is HOST else "GPU"
        put(kind, c_uint32, CONSTANTS[f"TRITONSERVER_INSTANCEGROUPKIND_{name}"])

    def ModelInstanceDeviceId(self, instance, number):
        put(number, c_int32, self.objects[instance].gpu or 0)

    def ModelInstanceReportStatistics(self, _instance, request, succeeded, *times):
        assert not succeeded & 1 or list(times) == sorted(times)
        assert "released" not in self.objects[request].events

    def ModelInstanceReportBatchStatistics(self, _instance, rows, *_times):
        self.batches.append(rows)

    def RequestIsCancelled(self, request, answer):
        put(answer, c_bool, self.objects[request].is_cancelled)

    def RequestInput(self, request, name, result):
        if text_at(name) not in self.objects[request].inputs:
            return self.own(f"unknown request input name {text_at(name)}")
        return put(result, c_uint64, self.handle(self.objects[request].inputs[text_at(name)]))

    def RequestOutputCount(self, request, count):
        put(count, c_uint32, len(self.objects[request].wanted))

    def RequestOutputName(self, request, index, name):
        put(name, c_void_p, self.text(self.objects[request].wanted[index]))

    def RequestRelease(self, request, _flags):
        self.objects[request].events.append("released")

    def InputProperties(self, handle, _name, dtype, shape, rank, _size, pieces):
        given = self.objects[handle]
        put(dtype, c_uint32, type_code(given.dtype))
        put(shape, c_void_p, given.shape.ctypes.data)
        put(rank, c_uint32, len(given.shape))
        put(pieces, c_uint32, len(given.pieces))

    def InputBuffer(self, handle, index, data, size, kind, number):
        piece = self.objects[handle].pieces[index]
        piece.describe(data, kind, number)
        put(size, c_uint64, piece.size)

    def ResponseNew(self, response, request):
        put(response, c_uint64, self.own(self.objects[request]))

    def ResponseOutput(self, response, result, name, code, shape, rank):
        request = self.objects[response]
        assert text_at(name) in set(request.wanted) - set(request.outputs)
        dtype = next(dtype for dtype in TYPES if type_code(dtype) == code)
        output = SimpleNamespace(request=request, dtype=dtype, shape=list((c_int64 * rank).from_address(shape)))
        request.outputs[text_at(name)] = output
        put(result, c_uint64, self.handle(output))

    def OutputBuffer(self, handle, data, size, kind, number):
        output = self.objects[handle]
        output.memory = output.request.allocate(size)
        output.memory.describe(data, kind, number)

    def ResponseSend(self, response, _flags, error):
        self.owned.remove(response)
        request = self.objects[response]
        request.events.append("answered")
        if error:
            request.error = self.objects[error]
        else:
            request.results = {
                name: output.memory.read().view(output.dtype).reshape(output.shape).copy()
                for name, output in request.outputs.items()
            }
