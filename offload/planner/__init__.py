"""Decides what lives where, as pure functions of the model, the hardware and the policy."""
