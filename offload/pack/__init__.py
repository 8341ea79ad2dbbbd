"""Making packs: compressed copies of a model that are models themselves. `checkpoint` reads them."""
