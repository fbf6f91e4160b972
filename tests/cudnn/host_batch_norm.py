"""cuDNN's deprecated training calls, and the back end's CuPy kernels, in NumPy on host memory."""

import ctypes

import numpy as np

import nbnorm
from nbnorm.cudnn import library
from nbnorm.cudnn.batch_norm import calls
from nbnorm.cudnn.descriptors import DATA_TYPES, NHWC, tensor_descriptor
from nbnorm.testing import reference

from ..support.cudnn import FakeCudnn

DTYPES = {code: dtype.numpy for dtype, code in DATA_TYPES.items()}


class OnHost(nbnorm.cudnn.Backend):
    on_host = True


class HostBatchNorm(FakeCudnn):
    """It fuses nothing. `launched` gets the shape of each call's x."""

    def __init__(self):
        super().__init__()
        for name in library._ARGUMENTS:
            if name.endswith("Size"):
                setattr(self, name.replace("cudnn", "_"), self._size)
        self.buffer_bytes = 0  # of each workspace and reserve

    def install(self, monkeypatch):
        loaded = library.Library(self)
        monkeypatch.setattr(library, "_search", lambda: loaded)
        monkeypatch.setattr(loaded, "handle", lambda _: 1)
        monkeypatch.setattr(calls, "elementwise", lambda _, outputs, __: KERNELS[outputs])
        fresh = tensor_descriptor.__wrapped__  # the cached ones are the real library's
        monkeypatch.setattr("nbnorm.cudnn.batch_norm.binding.tensor_descriptor", fresh)

    def _size(self, *arguments):
        arguments[-1]._obj.value = self.buffer_bytes

    def _SetTensor4dDescriptor(self, descriptor, order, code, *shape):
        self.alive[descriptor] = order, np.dtype(DTYPES[code]), shape

    def _arrays(self, descriptor, *addresses):
        order, dtype, (n, c, h, w) = self.alive[descriptor]
        for address in addresses:
            assert address % 16 == 0, "it can kill the CUDA context"
            memory = (ctypes.c_byte * (n * c * h * w * dtype.itemsize)).from_address(address)
            flat = np.frombuffer(memory, dtype)
            yield (
                np.moveaxis(flat.reshape(n, h, w, c), 3, 1)
                if order == NHWC
                else flat.reshape(n, c, h, w)
            )

    def _BatchNormalizationForwardTraining(self, *arguments):
        tensor, x, _, y, per_channel, weight, bias, momentum, *running, eps = arguments[4:-2]
        x, y = self._arrays(tensor, x, y)
        weight, bias, mean, invstd = self._arrays(per_channel, weight, bias, *arguments[-2:])
        tracked = self._arrays(per_channel, *filter(None, running))
        state = dict(zip(("running_mean", "running_var"), tracked, strict=False))
        exact = reference.forward(x, weight, bias, **state, momentum=momentum, eps=eps)
        for name, array in {"y": y, "mean": mean, "invstd": invstd, **state}.items():
            array[...] = getattr(exact, name)
        self.launched.append(x.shape)

    def _BatchNormalizationForwardTrainingEx(self, *arguments):
        self._BatchNormalizationForwardTraining(*arguments[1:7], *arguments[9:-5])

    def _BatchNormalizationBackward(self, *arguments):
        tensor, x, _, dy, _, dx, per_channel, *rows, _, mean, invstd = arguments[6:]
        x, dy, dx = self._arrays(tensor, x, dy, dx)
        weight, dweight, dbias, mean, invstd = self._arrays(per_channel, *rows, mean, invstd)
        normalized, dy, count = (x.astype(float) - mean) * invstd, dy.astype(float), x[:, 0].size
        sums, dots = (reference.total(terms, (0, 2, 3)) for terms in (dy, dy * normalized))
        dx[...] = (dy - (sums + normalized * dots) / count) * weight * invstd
        dweight[...], dbias[...] = dots, sums

    def _BatchNormalizationBackwardEx(self, *arguments):
        kept = arguments[1:9], arguments[11:13], arguments[15:19], arguments[20:-5]
        self._BatchNormalizationBackward(*(argument for part in kept for argument in part))


def save_parameters(w, b, weight, bias, low):
    weight[...], bias[...], low[...] = w, b, 0


def sum_over_samples(terms, instances, channels, factor, total):
    total[...] = terms.reshape(instances // channels, channels).sum(0, float) * factor


def blend(batch, factor, momentum, seen, running):
    share = momentum if seen < 0 else 1 / (seen + 1)
    running[...] = (1 - share) * running + share * factor * batch.astype(float)


KERNELS = {  # by their outputs
    "T weight, T bias, T low": save_parameters,
    "T total": sum_over_samples,
    "float64 running": blend,
}
