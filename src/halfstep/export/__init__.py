"""An engine in the forms that other runtimes take."""
