"""Writing packs, which are compressed copies of a model. `offload.checkpoint` reads them."""
