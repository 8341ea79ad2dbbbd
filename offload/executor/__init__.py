"""Runs a batch: builds or reuses its program, and executes that."""
