"""An experiment's settings: their types, how they are read, presets and sweeps."""
