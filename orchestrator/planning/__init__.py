"""From a model and a recipe to a `Plan`, refusing what could not be done or read back."""
