"""Keep decoded events in a cache that all trials on a node share."""
