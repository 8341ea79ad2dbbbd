"""Speed, memory and fidelity beside llama.cpp and accelerate. Run with `python -m benchmarks`."""
