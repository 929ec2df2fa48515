"""`edge serve`: bundles behind HTTP."""
