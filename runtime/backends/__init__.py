"""Backends run a bundle's stages: `contract` says how, and `selection` picks one."""
