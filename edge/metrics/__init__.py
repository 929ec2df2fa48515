"""Scores, as each benchmark defines them."""
