"""Compressing a module of experts, from its kept inputs and routing."""
