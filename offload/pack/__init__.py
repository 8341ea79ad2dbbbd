"""Writes packs, which are compressed copies of a model. `checkpoint` reads them."""
