"""Running trained networks: loading, tiling, image files and export. Nothing here needs BasicSR."""
