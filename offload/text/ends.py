"""End tokens that a model's files often leave out, or name wrongly."""

from collections.abc import Mapping

# gpt-oss's, GLM's and Gemma 4's. They count only together: other models have a "<|user|>" that ends nothing.
_HARMONY = {"<|return|>", "<|call|>"}
_PAIRS = _HARMONY, {"<|user|>", "<|observation|>"}, {"<turn|>", "<|tool_response>"}


def with_usual_ends(end_ids: set[int], added: Mapping[str, int]) -> set[int]:
    """`added` has the id of each added token."""
    if added.keys() >= _HARMONY:  # "<|end|>" closes the reasoning, and the answer follows
        end_ids = {i for i in end_ids if i != added.get("<|end|>")}
    return end_ids | {added[token] for pair in _PAIRS if added.keys() >= pair for token in pair}
