"""Finds what changed in a model between two moments."""
