"""Operators that are particular to our models."""
