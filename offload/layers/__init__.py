"""Each kind of layer: its shape, its tensors and the operations that it emits."""
