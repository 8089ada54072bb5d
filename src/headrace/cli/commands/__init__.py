"""The subcommands. A function's name is the command's name, and its docstring is the help text."""
