"""A pipeline for each task: what `edge.load` gives, and the results that it returns."""
