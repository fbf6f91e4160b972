"""Checks that run in each of several real processes. `test_sync` starts those."""
