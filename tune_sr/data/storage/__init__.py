"""The cache of decoded events, which all trials on a node share."""
