"""Schedules requests, runs sweeps, and turns logits into replies."""
