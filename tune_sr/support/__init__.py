"""Provide small tools that know nothing about searches."""
