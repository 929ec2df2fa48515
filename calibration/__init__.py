"""Post-training INT8: observe a float network once, then lower it for each target.

`fuse` finds the layers, `statistics` measures them, `search` picks those that stay in float, as
`accuracy_check` judges, and `lower` rewrites the rest.
docs/export.md gives the reasons for each step.
"""
