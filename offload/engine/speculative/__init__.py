"""Speculative decoding: drafts a tree of tokens, so that one sweep can accept several."""
