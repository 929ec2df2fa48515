"""Reads users' files and public data sets."""
