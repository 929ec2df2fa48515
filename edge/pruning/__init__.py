"""Drops a backbone's residual blocks, as a learnt policy proposes. docs/pruning.md gives the method."""
