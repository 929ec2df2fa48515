"""Reads videos with PyAV: `files` for clips and long recordings, and `live` for cameras and streams."""
