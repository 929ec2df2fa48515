"""Reads videos: `opening` for clips, animations and long recordings, and `live` for cameras and streams."""
