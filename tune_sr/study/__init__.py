"""One launch: its rounds, controls and trials. It decides everything from the store, and knows no Ray."""
