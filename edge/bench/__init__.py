"""Times a bundle beside its peers."""
