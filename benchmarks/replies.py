"""Replies to a set of prompts from one `LLM`, as JSON. The arguments are JSON too: see `main`."""

import dataclasses
import json
import sys

from offload import LLM

# Model-written: chat, code, prose and arithmetic in turn, so that any four in a row have one of each.
PROMPTS = [
    "I have a job interview tomorrow and I feel nervous. What can I do tonight to prepare?",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write the opening paragraph of a story about a lighthouse keeper who finds a letter.",
    "A train covers 180 km in 2.5 hours. How long does it need for 420 km? Show your steps.",
    "What is the difference between a virus and a bacterium?",
    "Write a C function that reverses a string in place, and explain it.",
    "Describe a street market at dawn, in the style of a travel essay.",
    "Pens cost $3 and notebooks $7. What do 14 pens and 9 notebooks cost? Work it out step by step.",
    "Can you suggest a plan for a weekend in Lisbon on a small budget?",
    "Write an SQL query for the five customers with the highest total of orders, and explain it.",
    "Write a short essay on why cities should plant more trees.",
    "Solve 5x - 17 = 3x + 29, and check the answer.",
]


def main(model: str, keywords: str, options: str, num_prompts: str) -> None:
    with LLM(model, **json.loads(keywords)) as llm:
        for prompt in PROMPTS[: int(num_prompts)]:
            reply = llm.generate([{"role": "user", "content": prompt}], **json.loads(options))
            print(json.dumps(dataclasses.asdict(reply)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
