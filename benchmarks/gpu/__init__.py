"""Checks and times edge on a GPU, through its command line alone. docs/benchmarks.md is the manual."""
