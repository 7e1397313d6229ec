"""The IPython extension: the only code that imports IPython."""
