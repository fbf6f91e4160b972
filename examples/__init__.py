"""Programs that use nbnorm. Run one from a checkout, as python -m examples.digits."""
