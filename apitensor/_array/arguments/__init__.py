"""The intake and the checks of arguments, for the namespace and for every family."""
