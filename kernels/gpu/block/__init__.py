"""The device functions that kernels are made of: loads, stores, reductions and epilogues."""
