"""A norm on our kernels as torch sees it: a node of autograd, and operators for a compiler."""
