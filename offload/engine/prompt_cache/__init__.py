"""Keeps cached prefixes on disk between runs."""
