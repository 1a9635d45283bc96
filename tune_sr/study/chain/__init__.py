"""The chain of rounds: what each aims at, what it starts from, and how its winner is measured."""
