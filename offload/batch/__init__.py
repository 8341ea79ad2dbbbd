"""Offline jobs: a file of requests to a file of results, resumably, here or on a Ray cluster."""
