"""Runs a case on our back ends or on someone else's norm, and says what is wrong."""
