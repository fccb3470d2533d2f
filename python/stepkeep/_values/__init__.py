"""Converts states and identities to the library's value tree, and back."""
