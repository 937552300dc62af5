"""Each importer here maps one tool's names and conventions onto layers. checkpoints.py lists them."""
