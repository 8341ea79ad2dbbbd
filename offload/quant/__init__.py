"""Weight formats, described as data."""
