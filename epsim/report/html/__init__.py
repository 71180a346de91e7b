"""The HTML pages that `--report` writes, and their charts."""
