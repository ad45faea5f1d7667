"""One module per `crwkv-sr` command, each with `add_arguments(parser)` and `run(args)`."""
