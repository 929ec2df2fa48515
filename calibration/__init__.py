"""Post-training INT8: observe a float network once, then lower it for each target.

`fuse` finds the layers, `calibrate` measures them, `search` picks those that stay in float, and `lower`
rewrites the rest. docs/export.md gives the reasons for each step.
"""
