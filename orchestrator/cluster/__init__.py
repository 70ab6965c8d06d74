"""Starting workers and calling them. This is the only package that knows Ray."""
