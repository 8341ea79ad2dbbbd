"""The second peer: transformers with accelerate's disk offload. Prints its decoding rate.

python -m benchmarks.accelerate_peer MODEL WEIGHT_BYTES TOKENS
"""

import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM


def main(path: str, weight_nbytes: int, num_tokens: int) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(
            path,
            dtype=torch.bfloat16,
            device_map="auto",
            max_memory={"cpu": weight_nbytes},
            offload_folder=folder,
        )
        output = model(torch.arange(100, 116)[None], use_cache=True)
        start = time.perf_counter()
        for _ in range(num_tokens):
            output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
        print(num_tokens / (time.perf_counter() - start))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
