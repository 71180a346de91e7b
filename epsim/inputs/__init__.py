"""Users' files, presets and defaults become a `Job` here."""
