"""Draws problems, and shrinks one that fails."""
