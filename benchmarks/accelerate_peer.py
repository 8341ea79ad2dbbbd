"""The second peer: transformers with accelerate's offloading. It prints its rate of decoding.

python -m benchmarks.accelerate_peer MODEL PROMPT_TOKENS TOKENS BYTES_FOR_WEIGHTS
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def main(path: str, prompt_tokens: int, num_tokens: int, ram_nbytes: int) -> None:
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder, torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(
            path,
            dtype=torch.bfloat16,
            device_map="auto",
            max_memory={"cpu": ram_nbytes},
            offload_folder=folder,
        )
        token_ids = torch.arange(prompt_tokens)[None] + 100
        cache = None
        times = []
        for _ in range(1 + num_tokens):
            output = model(token_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            token_ids = output.logits.argmax(-1)
            cache = output.past_key_values
            times.append(time.perf_counter())
        print(num_tokens / (times[-1] - times[0]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
