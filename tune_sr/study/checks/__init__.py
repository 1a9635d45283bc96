"""The checks that refuse a space before it trains, and the one that verifies each winner."""
