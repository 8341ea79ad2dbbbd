"""Holds weights, KV cache and activations in three tiers, and moves them to where they are used."""
