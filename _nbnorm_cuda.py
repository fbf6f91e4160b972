"""The first module that a pickled converted model asks for.

Where it is missing, some loaders install the package that has the missing module's name. `nbnorm`
on PyPI is another project, and no index can serve a name that begins with an underscore.
"""

from nbnorm.torch.classes import _blank
from nbnorm.torch.copies import _rebuild, blank_layer
from nbnorm.torch.fusion.forward import FusedForward

__all__ = ["FusedForward", "_blank", "_rebuild", "blank_layer"]
