"""Infers types, ranks and symbolic shapes."""
