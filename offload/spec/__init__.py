"""What a model is, as plain data: formats, tensors, layers and the families that name them."""
