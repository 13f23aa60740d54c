"""One typed schema that yields the flags, the variables, the config file and their reference."""
