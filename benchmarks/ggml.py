"""llama.cpp's own products, called in this process."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from offload.checkpoint.gguf import GGML_TYPES
from offload.quant.formats import F32, Format

_TYPES = {format: number for number, format in GGML_TYPES.items()}
_CONTEXT_NBYTES = 1 << 20  # for the descriptions of tensors and of a graph
_SILENT = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)


class _Parameters(ctypes.Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


class Ggml:
    def __init__(self, folder: Path, num_threads: int) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._call("log_set", _SILENT, None)
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, num_threads)

    @contextlib.contextmanager
    def products(
        self, format: Format, matrices: Sequence[np.ndarray], x: np.ndarray
    ) -> Iterator[Callable[[], np.ndarray]]:
        """A function that multiplies `x` by each matrix, and returns the last results."""
        with contextlib.ExitStack() as stack:
            stored, working = self._context(stack), self._context(stack)
            weights = [self._tensor(stored, format, len(each), x.shape[1]) for each in matrices]
            self._allocate(stack, stored, self._best_buffer_type(format, len(matrices[0]), x))
            inputs, graph = self._tensor(working, F32, *x.shape), self._call("new_graph", working)
            for weight in weights:
                product = self._call("mul_mat", working, weight, inputs)
                self._call("build_forward_expand", graph, product)
            self._allocate(stack, working, self._call("backend_cpu_buffer_type"))
            for tensor, array in zip([inputs, *weights], [x, *matrices], strict=True):
                self._call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
            out = np.empty((len(x), len(matrices[-1])), np.float32)

            def multiply() -> np.ndarray:
                self._call("backend_graph_compute", self._backend, graph)
                self._call("backend_tensor_get", product, out.ctypes.data, 0, out.nbytes)
                return out

            yield multiply

    def _best_buffer_type(self, format: Format, height: int, x: np.ndarray) -> int:
        """As in loading a model: one that repacks the weights, if any takes this format."""
        device, registry = self._call("backend_get_device", self._backend), self._call("backend_cpu_reg")
        address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        for kind in itertools.takewhile(bool, extras):
            with contextlib.ExitStack() as stack:
                stored, working = self._context(stack), self._context(stack)
                weight = self._tensor(stored, format, height, x.shape[1])
                self._allocate(stack, stored, kind)
                product = self._call("mul_mat", working, weight, self._tensor(working, F32, *x.shape))
                if self._call("backend_dev_supports_op", device, product, result=c_bool):
                    return int(kind)
        return self._call("backend_cpu_buffer_type")

    def _context(self, stack: contextlib.ExitStack) -> int:
        context = self._call("init", _Parameters(_CONTEXT_NBYTES, None, True))
        stack.callback(self._call, "free", context)
        return context

    def _tensor(self, context: int, format: Format, height: int, width: int) -> int:
        return self._call("new_tensor_2d", context, c_int(_TYPES[format]), width, height)

    def _allocate(self, stack: contextlib.ExitStack, context: int, buffer_type: int) -> None:
        buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        stack.callback(self._call, "backend_buffer_free", buffer)

    def _call(self, name: str, *arguments: Any, result: Any = c_void_p) -> int:
        """A Python integer goes as a whole register: a pointer, or a size."""
        function = self._library[f"ggml_{name}"]
        function.restype = result
        return int(function(*(c_void_p(each) if isinstance(each, int) else each for each in arguments)) or 0)
