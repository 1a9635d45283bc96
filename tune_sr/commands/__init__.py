"""What each command does. `cli` imports only the one that is asked for."""
