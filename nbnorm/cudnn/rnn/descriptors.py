"""An RNN, and one batch of its sequences, as cuDNN's descriptors."""

from ctypes import byref, c_double, c_int, c_size_t

from ...kernels.dtypes import FLOAT16
from ..arguments import Shape
from ..descriptors import DATA_TYPES
from ..library import Owned, load
from .shapes import Architecture

CELLS = {"relu": 0, "tanh": 1, "lstm": 2, "gru": 3}
STANDARD_ALGORITHM, TWO_BIASES, PADDED_IO, TIME_MAJOR_PADDED = 0, 2, 1, 0
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
INFERENCE, TRAINING = 0, 1

_ZERO = c_double(0)  # its bytes are a zero of the narrower floats too


class Network(Owned):
    """It never changes, so threads share it."""

    def __init__(self, handle: int, architecture: Architecture, tensor_cores: bool) -> None:
        library, dtype, hidden = load(), architecture.dtype, architecture.hidden_size
        super().__init__(library, "cudnnCreateRNNDescriptor", "cudnnDestroyRNNDescriptor")
        self.architecture = architecture
        self._no_dropout = Owned(
            library, "cudnnCreateDropoutDescriptor", "cudnnDestroyDropoutDescriptor"
        )
        library.call("cudnnSetDropoutDescriptor", self._no_dropout.pointer, handle, 0, None, 0, 0)
        fast_math = TENSOR_OP_MATH if dtype is FLOAT16 else DEFAULT_MATH  # the default has TF32
        library.call(
            "cudnnSetRNNDescriptor_v8",
            *(self.pointer, STANDARD_ALGORITHM, CELLS[architecture.mode], TWO_BIASES),
            *(architecture.directions == 2, architecture.skips_input),
            *(DATA_TYPES[dtype], DATA_TYPES[dtype.acc], fast_math if tensor_cores else FMA_MATH),
            *(architecture.input_size, hidden, hidden, architecture.num_layers),  # no projection
            *(self._no_dropout.pointer, PADDED_IO),
        )
        self.weight_bytes = library.fetch(
            "cudnnGetRNNWeightSpaceSize", c_size_t, handle, self.pointer
        )


class Sequences:
    """One batch. It ends with its longest sequence: cuDNN does not see any later steps."""

    def __init__(self, handle: int, network: Network, lengths: Shape, mode: int) -> None:
        architecture = network.architecture
        self.x = _data(architecture, lengths, architecture.input_size)
        self.y = _data(architecture, lengths, architecture.directions * architecture.hidden_size)
        self.state = _state(architecture, len(lengths))
        workspace, reserve = c_size_t(), c_size_t()
        load().call(
            "cudnnGetRNNTempSpaceSizes",
            *(handle, network.pointer, mode, self.x.pointer, byref(workspace), byref(reserve)),
        )
        self.workspace_bytes, self.reserve_bytes = workspace.value, reserve.value


def _data(architecture: Architecture, lengths: Shape, width: int) -> Owned:
    library = load()
    descriptor = Owned(library, "cudnnCreateRNNDataDescriptor", "cudnnDestroyRNNDataDescriptor")
    library.call(
        "cudnnSetRNNDataDescriptor",
        *(descriptor.pointer, DATA_TYPES[architecture.dtype], TIME_MAJOR_PADDED),
        *(max(lengths), len(lengths), width, (c_int * len(lengths))(*lengths), byref(_ZERO)),
    )
    return descriptor


def _state(architecture: Architecture, batch: int) -> Owned:
    library, hidden = load(), architecture.hidden_size
    descriptor = Owned(library, "cudnnCreateTensorDescriptor", "cudnnDestroyTensorDescriptor")
    library.call(
        "cudnnSetTensorNdDescriptor",
        *(descriptor.pointer, DATA_TYPES[architecture.dtype], 3),
        *((c_int * 3)(*architecture.state_shape(batch)), (c_int * 3)(batch * hidden, hidden, 1)),
    )
    return descriptor
