"""Measurements of the product: what the docs' figures come from."""
