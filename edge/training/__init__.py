"""Trains models on users' data."""
