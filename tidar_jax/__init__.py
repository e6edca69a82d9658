"""TiDAR in JAX."""
