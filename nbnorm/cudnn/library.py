"""Finds cuDNN, declares its C functions, checks their statuses and keeps its handles."""

import ctypes
import sys
import threading
import weakref
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from ..kernels.errors import BackendError
from ..kernels.tensor.context import ExecutionContext

INSTALL = (
    "install nbnorm-cuda's extra [cu12-cudnn] or [cu13-cudnn], "
    "or pip install 'nvidia-cudnn-cu12>=9,<10' (or -cu13)"
)

# Statuses come in families of a thousand. Those of these two mean that nothing was launched.
BAD_PARAM, NOT_SUPPORTED = 2, 3
MOST_ELEMENTS = 2**31 - 1

_CTYPES = {"p": c_void_p, "i": c_int, "q": c_int64, "f": c_float, "d": c_double, "z": c_size_t}
_ARGUMENTS = {  # pointer, int, int64, float, double, size_t
    "cudnnGetLastErrorString": "pz",
    "cudnnCreate": "p",
    "cudnnDestroy": "p",
    "cudnnSetStream": "pp",
    "cudnnQueryRuntimeError": "ppip",
    "cudnnCreateTensorDescriptor": "p",
    "cudnnDestroyTensorDescriptor": "p",
    "cudnnCreateActivationDescriptor": "p",
    "cudnnDestroyActivationDescriptor": "p",
    "cudnnSetActivationDescriptor": "p iid",
    "cudnnSetTensor4dDescriptor": "p ii iiii",
    "cudnnBatchNormalizationForwardInference": "pi pp pp pp ppp pp d",
    "cudnnBatchNormalizationForwardTraining": "pi pp pp pp ppp dpp dpp",
    "cudnnBatchNormalizationForwardTrainingEx": "pii pp pp pp pp ppp dpp dpp p pz pz",
    "cudnnBatchNormalizationBackward": "pi pppp pp pp pp pppp dpp",
    "cudnnBatchNormalizationBackwardEx": "pii pppp pp pp pp pp pp ppppp dpp p pz pz",
    "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize": "pii ppp p p p",
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": "pii ppppp p p p",
    "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": "pii p p p",
    "cudnnBackendCreateDescriptor": "ip",
    "cudnnBackendDestroyDescriptor": "p",
    "cudnnBackendSetAttribute": "p iiq p",
    "cudnnBackendGetAttribute": "p iiq pp",
    "cudnnBackendFinalize": "p",
    "cudnnBackendExecute": "ppp",
    "cudnnSetTensorNdDescriptor": "p ii pp",
    "cudnnCreateDropoutDescriptor": "p",
    "cudnnDestroyDropoutDescriptor": "p",
    "cudnnSetDropoutDescriptor": "pp f pz q",
    "cudnnCreateRNNDescriptor": "p",
    "cudnnDestroyRNNDescriptor": "p",
    "cudnnSetRNNDescriptor_v8": "p iiiii iii iiii p i",
    "cudnnCreateRNNDataDescriptor": "p",
    "cudnnDestroyRNNDataDescriptor": "p",
    "cudnnSetRNNDataDescriptor": "p ii iii pp",
    "cudnnGetRNNWeightSpaceSize": "pp p",
    "cudnnGetRNNWeightParams": "pp i zp i pp pp",
    "cudnnGetRNNTempSpaceSizes": "pp ip pp",
    "cudnnRNNForward": "pp ip pp pp ppp ppp zp zp zp",
    "cudnnRNNBackwardData_v8": "pp p ppp pp pppp pppp zp zp zp",
    "cudnnRNNBackwardWeights_v8": "pp ip pp pp pp zp zp zp",
}


class CudnnError(RuntimeError):
    """cuDNN failed in a call that it had accepted."""


class Library:
    def __init__(self, binary: Any) -> None:
        self._binary = binary
        binary.cudnnGetVersion.restype = c_size_t
        binary.cudnnGetErrorString.restype = c_char_p
        self.version: int = binary.cudnnGetVersion()
        if self.version // 10000 != 9:
            raise BackendError(
                f"cuDNN 9 is needed, and version {self.version} was found; {INSTALL}"
            )
        for name, letters in _ARGUMENTS.items():
            getattr(binary, name).argtypes = [
                _CTYPES[letter] for letter in letters.replace(" ", "")
            ]
        self._threads = threading.local()

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._binary, name)(*arguments)
        if status:
            message = f"{name} returned {self.status_name(status)}{self._last_reason()}"
            refused = status // 1000 in (BAD_PARAM, NOT_SUPPORTED)
            cure = "; use 'cuda'" if "BatchNormalization" in name else ""
            raise BackendError(message + cure) if refused else CudnnError(message)

    def fetch(self, name: str, kind: Any, *arguments: Any) -> int:
        """Call a function whose last parameter receives its result."""
        result = kind()
        self.call(name, *arguments, ctypes.byref(result))
        return int(result.value or 0)

    def status_name(self, status: int) -> str:
        return str(self._binary.cudnnGetErrorString(status).decode())

    def _last_reason(self) -> str:
        text = ctypes.create_string_buffer(512)
        self._binary.cudnnGetLastErrorString(text, len(text))
        return f" ({text.value.decode(errors='replace').strip()})" if text.value else ""

    def handle(self, ctx: ExecutionContext) -> int:
        """This thread's handle for the call's device, set to its stream."""
        handles = vars(self._threads)
        key = str(ctx.device)
        if key not in handles:
            try:
                handles[key] = Owned(self, "cudnnCreate", "cudnnDestroy")
            except CudnnError as error:
                raise BackendError(f"{error}; cuDNN must match CuPy's CUDA version") from error
        self.call("cudnnSetStream", handles[key].pointer, ctx.stream.ptr)
        return int(handles[key].pointer)


class Owned:
    """A cuDNN object that is destroyed with this one."""

    def __init__(self, library: Library, create: str, destroy: str, *arguments: int) -> None:
        self.pointer = library.fetch(create, c_void_p, *arguments)
        # At exit the CUDA context may be gone already, and takes the object with it.
        weakref.finalize(self, library.call, destroy, self.pointer).atexit = False


def load() -> Library:
    found = _search()
    if isinstance(found, str):
        raise BackendError(found)
    return found


@cache
def _search() -> Library | str:
    """A failure is remembered too, since a caller who falls back asks on every call."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = load_nvidia_dynamic_lib("cudnn")
        default = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
        return Library(ctypes.CDLL(loaded.abs_path or default))
    except BackendError as error:
        return str(error)
    except (ImportError, OSError, RuntimeError):
        return f"cuDNN 9 was not found; {INSTALL}"
