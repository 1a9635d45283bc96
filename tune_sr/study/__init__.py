"""Run the rounds, controls and trials of a search. Every decision follows from the store, without Ray."""
