"""Workers' links to each other."""
