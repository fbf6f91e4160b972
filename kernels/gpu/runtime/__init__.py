"""Host code: loads cubins and launches them through the CUDA driver."""
