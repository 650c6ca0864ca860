"""Modules that hold weights and caches, and checkpoint loading."""
