"""The benchmark of nbnorm.cudnn: `python -m bench.cudnn`."""
