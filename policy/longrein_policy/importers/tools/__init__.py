"""One importer for each tool or format, which maps its names and conventions onto layers. checkpoints.py lists them."""
