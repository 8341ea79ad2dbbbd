"""Finding a model and reading its files, which are used in place and never altered."""
