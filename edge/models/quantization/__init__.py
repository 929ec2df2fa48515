"""Calibrates a whole model on data: it applies `edge.calibration` to each stage, and checks the outputs."""
