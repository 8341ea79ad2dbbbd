"""Forwards the names that engine/speculative still imports from here."""

from offload.planner.draft import MAX_DRAFT_TOKENS, best_chain, bucket_length, verify_times

__all__ = ["MAX_DRAFT_TOKENS", "best_chain", "bucket_length", "verify_times"]
