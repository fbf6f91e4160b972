"""The norms on a GPU. A kernel's path gives its data layout and its strategy.

nchw/, nhwc/    the kernels: `persistent` is one launch, `multipass` the general path
depthwise/      batch norm inside the depthwise convolution that follows it
per_channel/    the small kernels between the passes
block/          the device functions that they are made of
codegen/        compiles them; runtime/ launches them
plan.py         chooses among them; passes.py and depthwise_passes.py put the launches in order
staging.py      which tensors they take as they lie; transpose.py copies one from the other layout
"""
