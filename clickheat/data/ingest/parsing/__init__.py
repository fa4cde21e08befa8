"""Parsers that convert raw columns to ids, numbers and times, and the path syntax for nested fields."""
