"""The stored record of each step: making one, checking it against a model, and loading it."""
