"""A package, so that the fixture with two workers ends when these tests do."""
