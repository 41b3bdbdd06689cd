"""The smallest task that a package can add to trainnb: fitting a line to points."""
