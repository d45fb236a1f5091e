"""Each job of the plugin as a function."""
