"""Chooses each token, and decides when a reply stops."""
