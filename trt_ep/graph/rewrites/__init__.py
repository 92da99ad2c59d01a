"""Rewrites that leave results as they were, one to a file."""
