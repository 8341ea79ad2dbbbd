"""Finding a model and reading its headers. Files are used in place and never altered."""
