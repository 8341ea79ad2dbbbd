"""Speculation: guessing a tree of next tokens, so that one sweep can confirm many."""
