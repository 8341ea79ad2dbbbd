"""Model families. Each maps a Hugging Face config, or GGUF metadata, to layer shapes and tensor names."""
