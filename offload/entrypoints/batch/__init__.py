"""Turns a file of requests into a file of results, resumably, here or on a Ray cluster."""
