"""What the GPU's and the CPU's compilers share: specialization, signatures and the disk cache."""
