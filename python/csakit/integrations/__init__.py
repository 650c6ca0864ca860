"""csakit inside other packages."""
