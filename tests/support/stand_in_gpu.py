"""Stand-ins for NVIDIA's libraries, over which the real onnxruntime-gpu runs on a machine with no GPU.

Option parsing, node placement, IO binding and the copies to and from the device are then onnxruntime's own.
Device memory is host memory. Of CUDA's arithmetic only cuBLAS's matrix product is done: every other kernel
returns at once. TensorRT's engines are run by onnxruntime on the CPU, so they compute everything.

Each function of the compiled libraries returns 0, which is success, unless `install` gave it a body.
"""

import ctypes
import itertools
import re
import struct
import subprocess
import sys
from collections import defaultdict
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

WHEEL = Path(sys.prefix) / "onnxruntime-gpu"  # apart, since its package is named onnxruntime too
TENSORRT_SYMBOLS = {  # they have no symbol version that names their library
    "libnvinfer.so.10": [
        "createInferBuilder_INTERNAL",
        "createInferRefitter_INTERNAL",
        "createInferRuntime_INTERNAL",
        "getInferLibVersion",
        "getPluginRegistry",
    ],
    "libnvonnxparser.so.10": ["createNvOnnxParser_INTERNAL", "createNvOnnxParserRefitter_INTERNAL"],
    "libcurand.so.10": [],  # linked, and never called
    "libnothing.so": ["nothing"],  # ours: the body of every method that does not matter
}
MAX_ARGUMENTS = 14  # cublasSgemm's. All are integers or pointers, so one signature can pass on any call
CUDNN_ATTR_ENGINEHEUR_RESULTS = 202
CUDNN_INTEGERS = {3: "q", 23: "i"}  # CUDNN_TYPE_INT64 and CUDNN_TYPE_INT32


@dataclass
class Faults:
    gain: float = 1.0  # of every result that the GPU computes; 0 if it computes nothing
    stuck: bool = False  # it goes on giving its first result
    tensorrt_lacks: tuple = ()  # operators that its parser refuses


faults = Faults()
calls = defaultdict(list)  # what onnxruntime asked of the libraries
_first_results = {}
_kept = []  # C holds only the addresses of these


def build(folder):
    """Compile a library for each that the wheel's CUDA and TensorRT providers link."""
    providers = (WHEEL / "onnxruntime" / "capi").glob("libonnxruntime_providers_*.so")
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *providers], text=True)
    versioned = defaultdict(set)
    for symbol, library in re.findall(r"(\w+)@(libcu[\w.]+)", listing):
        versioned[library].add(symbol)
    names = [f"a{number}" for number in range(MAX_ARGUMENTS)]
    declared, passed = ", ".join(f"long {name}" for name in names), ", ".join(names)
    for library, symbols in (versioned | TENSORRT_SYMBOLS).items():
        source = "".join(
            f"long (*{name}_body)({declared});\n"
            f"long {name}({declared}) {{ return {name}_body ? {name}_body({passed}) : 0; }}\n"
            for name in symbols
        )
        # --default-symver gives each symbol the library's name as its version, as NVIDIA does.
        link = f"-Wl,-soname,{library},--default-symver"
        command = ["cc", "-shared", "-fPIC", link, "-o", folder / library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)


def install(folder):
    """Make this process, which must not have imported onnxruntime yet, use the wheel and the stand-ins."""
    sys.path.insert(0, str(WHEEL))
    for library in folder.iterdir():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    for name, body in BODIES.items():
        c_void_p.in_dll(ctypes.CDLL(None), f"{name}_body").value = _address(body)


def reset(new_faults):
    vars(faults).update(vars(new_faults))
    calls.clear()
    _first_results.clear()


def _c(*kinds):
    """Make a function callable from C, with arguments of these types. It returns an integer, by default 0."""
    return lambda body: ctypes.CFUNCTYPE(c_int64, *kinds)(lambda *arguments: body(*arguments) or 0)


def _address(thing):
    _kept.append(thing)
    return ctypes.cast(thing, c_void_p).value


def _write(address, layout, *values):
    content = struct.pack(layout, *values)
    ctypes.memmove(address, content, len(content))


def _array(address, shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _as_the_gpu_gives(name, result):
    if faults.stuck:
        result = _first_results.setdefault(name, result)
    return result * faults.gain if result.dtype.kind == "f" else result


# CUDA


def _gives(number):
    return _c(c_void_p)(lambda out: _write(out, "i", number))


_handle = _c(c_void_p)(lambda out: _write(out, "P", 1))
_copy = _c(c_void_p, c_void_p, c_size_t)(lambda to, source, size: ctypes.memmove(to, source, size) and 0)


@_c(c_void_p, c_size_t)
def _allocate(out, size):
    _kept.append(block := np.zeros(size + 256, np.uint8))
    _write(out, "P", block.ctypes.data + -block.ctypes.data % 256)


@_c(c_void_p)
def _properties(out):
    """An Orin's, as far as CUDA 12's cudaDeviceProp matters: from totalGlobalMem to multiProcessorCount."""
    _write(out, "288s", b"Stand-in")
    threads, grid, capability = (1024, 1024, 1024, 64), (2**31 - 1, 65535, 65535), (8, 7)
    fields = (8 << 30, 49152, 65536, 32, 2**31 - 1, *threads, *grid, 1, 65536, *capability, 512, 32, 0, 8)
    _write(out + 288, "NNiiN4i3iiN2iNNii", *fields)


@_c(c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p)
def _cudnn_attribute(_, name, kind, __, count, out):
    """Every convolution has one way of being run, with no notes and no workspace."""
    if kind in CUDNN_INTEGERS:
        _write(out, CUDNN_INTEGERS[kind], 0)
    if count:
        _write(count, "q", int(name == CUDNN_ATTR_ENGINEHEUR_RESULTS))


@_c(c_void_p, *[c_int] * 5, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p, c_int)
def _sgemm(_, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    """C = alpha op(A) op(B) + beta C, with the matrices stored by columns."""

    def matrix(address, rows, columns, stride, transposed=False):
        if transposed:
            return matrix(address, columns, rows, stride).T
        return _array(address, (columns, stride))[:, :rows].T

    alpha, beta, out = (
        c_float.from_address(alpha).value,
        c_float.from_address(beta).value,
        matrix(c, m, n, ldc),
    )
    product = alpha * matrix(a, m, k, lda, transpose_a) @ matrix(b, k, n, ldb, transpose_b)
    out[:] = _as_the_gpu_gives((m, n, k), product + beta * out if beta else product)


# TensorRT 10. An object is a table of virtual methods, then a pointer to another such object that does the
# work. The numbers are places in those tables, counted in NvInferImpl.h and NvOnnxParser.h.


def _object(methods):
    nothing = _address(ctypes.CDLL(None).nothing)
    table = (c_void_p * 128)(*(_address(methods[n]) if n in methods else nothing for n in range(128)))
    address = _address(instance := (c_void_p * 2)(_address(table)))
    instance[1] = address  # it does its own work
    return address


def _method(*kinds):
    return lambda body: _c(c_void_p, *kinds)(lambda _, *arguments: body(*arguments))


def _returns(make):
    return _method()(make)


def _bytes(content):
    data = _address(ctypes.create_string_buffer(content))
    return _object({2: _returns(lambda: data), 3: _returns(lambda: len(content))})


_parsed = []  # the models that were parsed, of which the last is built next


@_c()
def _parser():
    subgraphs = []

    def read(address, size):
        return onnx.load_from_string(ctypes.string_at(address, size))

    def supports(address, size):
        graph = read(address, size).graph
        inner = {
            each.name
            for each in graph.value_info
            if each.type.tensor_type.elem_type == onnx.TensorProto.UINT8
        }
        inner -= {each.name for each in (*graph.input, *graph.output)}  # only they may be uint8
        good = [
            node.op_type not in faults.tensorrt_lacks and not inner.intersection(node.output)
            for node in graph.node
        ]
        runs = itertools.groupby(range(len(good)), good.__getitem__)
        subgraphs[:] = [list(run) for supported, run in runs if supported]
        return all(good)

    def nodes(index, length):
        _write(length, "q", len(subgraphs[index]))
        return _address((c_int64 * len(subgraphs[index]))(*subgraphs[index]))

    return _object(
        {
            0: _method(c_void_p, c_size_t)(lambda *model: _parsed.append(read(*model)) or True),  # parse
            17: _method(c_void_p, c_size_t)(supports),  # supportsModelV2
            18: _returns(lambda: len(subgraphs)),  # getNbSubgraphs
            20: _method(c_int64, c_void_p)(nodes),  # getSubgraphNodes
        }
    )


def _network():
    def tensor(value):
        name = _address(c_char_p(value.name.encode()))
        no_open_sizes = _c(c_void_p)(lambda out: _write(out, "i", 0) or out)
        return _object({3: _returns(lambda: name), 5: no_open_sizes})  # getName, getDimensions

    def inputs():
        stored = {each.name for each in _parsed[-1].graph.initializer}
        return [each for each in _parsed[-1].graph.input if each.name not in stored]

    return _object(
        {
            14: _returns(lambda: len(inputs())),  # getNbInputs
            15: _method(c_int)(lambda index: tensor(inputs()[index])),  # getInput
            16: _returns(lambda: len(_parsed[-1].graph.output)),  # getNbOutputs
            17: _method(c_int)(lambda index: tensor(_parsed[-1].graph.output[index])),  # getOutput
        }
    )


@_c()
def _builder():
    def build_engine():
        calls["engines built"].append([node.op_type for node in _parsed[-1].graph.node])
        return _bytes(_parsed[-1].SerializeToString())

    timing_cache = _object({2: _returns(lambda: _bytes(b"timings"))})
    config = {
        11: _method(c_int)(calls["builder flags"].append),  # setFlag
        40: _returns(lambda: timing_cache),  # createTimingCache
        42: _returns(lambda: timing_cache),  # getTimingCache
    }
    return _object(
        {
            2: _returns(lambda: True),  # platformHasFastFp16
            7: _returns(lambda: _object(config)),  # createBuilderConfig
            8: _returns(_network),  # createNetworkV2
            14: _returns(build_engine),  # buildSerializedNetwork
        }
    )


def _engine(address, size):
    import onnxruntime

    content = ctypes.string_at(address, size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    graph = onnx.load_from_string(content).graph
    inputs, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    tensors = {each.name: each.type.tensor_type for each in (*graph.input, *graph.output)}
    names, addresses = [_address(c_char_p(name.encode())) for name in inputs + outputs], {}

    def shape(name):
        return [size.dim_value for size in tensors[name].shape.dim]

    def memory(name):
        return _array(
            addresses[name], shape(name), onnx.helper.tensor_dtype_to_np_dtype(tensors[name].elem_type)
        )

    @_c(c_void_p, c_void_p, c_char_p)
    def get_shape(out, _, name):  # a struct is returned through a hidden first argument
        sizes = shape(name.decode())
        _write(out, f"i{len(sizes)}q", len(sizes), *sizes)
        return out

    def enqueue():
        results = session.run(outputs, {name: memory(name) for name in inputs})
        for name, result in zip(outputs, results, strict=True):
            memory(name)[...] = _as_the_gpu_gives(name, result)
        return True

    context = {
        21: _returns(lambda: True),  # setInputShape
        22: get_shape,
        24: _method(c_char_p, c_void_p)(lambda name, at: addresses.update({name.decode(): at}) or True),
        37: _returns(enqueue),  # enqueueV3
    }
    return _object(
        {
            5: _returns(lambda: _object(context)),  # createExecutionContext
            19: get_shape,
            23: _method(c_char_p)(lambda name: 1 if name.decode() in inputs else 2),  # getTensorIOMode
            30: _returns(lambda: len(names)),  # getNbIOTensors
            31: _method(c_int)(names.__getitem__),  # getIOTensorName
        }
    )


BODIES = {
    "cudaGetDeviceCount": _gives(1),
    "cudaGetDevice": _gives(0),
    "cudaRuntimeGetVersion": _gives(12060),
    "cudaGetDeviceProperties_v2": _properties,
    "cudaMalloc": _allocate,
    "cudaMallocHost": _allocate,
    "cudaMemcpy": _copy,
    "cudaMemcpyAsync": _copy,
    "cudaStreamCreateWithFlags": _handle,
    "cudnnGetVersion": _c()(lambda: 90300),
    "cudnnGetErrorString": _c()(lambda: _address(c_char_p(b"stand-in"))),
    "cudnnCreate": _handle,
    "cudnnBackendCreateDescriptor": _c(c_int, c_void_p)(lambda _, out: _write(out, "P", 1)),
    "cudnnBackendGetAttribute": _cudnn_attribute,
    "cublasSetMathMode": _c(c_void_p, c_int)(lambda _, mode: calls["math modes"].append(mode)),
    "cublasSgemm_v2": _sgemm,
    "getInferLibVersion": _c()(lambda: 100300),
    "getPluginRegistry": _c()(lambda: _object({})),
    "createInferBuilder_INTERNAL": _builder,
    "createInferRuntime_INTERNAL": _c()(lambda: _object({3: _method(c_void_p, c_size_t)(_engine)})),
    "createNvOnnxParser_INTERNAL": _parser,
}
