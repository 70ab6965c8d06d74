"""What is done to the weights, as a user writes it and as each export records it."""

from orchestrator.recipe.loading import load_recipe, ready_recipes
from orchestrator.recipe.schema import Group, Patterns, Recipe, Scheme

__all__ = ["Group", "Patterns", "Recipe", "Scheme", "load_recipe", "ready_recipes"]
