"""What a file of weights is: finding it, reading it, and rebuilding its network."""
