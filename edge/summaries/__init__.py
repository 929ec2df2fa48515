"""Summaries of many captions, by topic."""
