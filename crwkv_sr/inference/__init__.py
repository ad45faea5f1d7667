"""One picture through a chain of networks: its values, precision, tiles and size. Nothing here needs BasicSR."""
