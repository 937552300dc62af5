"""Import other tools' checkpoints as policies. Nothing here runs code from a file or imports the tool that wrote it."""
