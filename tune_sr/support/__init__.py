"""Small tools that know nothing about searches."""
