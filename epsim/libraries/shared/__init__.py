"""Code that several libraries use. This package is not a library itself."""
