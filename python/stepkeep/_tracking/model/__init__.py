"""Reads and writes a live model: its modules, their slots, and the offloaders that hold them."""
