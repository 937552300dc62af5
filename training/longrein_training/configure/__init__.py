"""From what the user typed to checked settings and a checked trial. It knows every algorithm and engine, but no JAX."""
