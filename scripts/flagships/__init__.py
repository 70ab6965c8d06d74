"""The largest open models in their published forms: tiny for checks, and full-size for plans."""
