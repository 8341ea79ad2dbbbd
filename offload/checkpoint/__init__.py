"""Finds a model and reads its files. They are used in place and never altered."""
