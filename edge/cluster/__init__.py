"""Runs that are too large for one process: results in a folder, and work spread by Ray."""
