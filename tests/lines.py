"""Finds the line that a report should name, so that tests need not count lines."""

import inspect


def line_with(source, text):
    """Returns the number of the first line that holds `text`."""
    return source[: source.index(text)].count("\n") + 1


def marked_line(source, mark):
    """Returns the number of the line that ends with the comment `// mark`."""
    return line_with(f"{source}\n", f"// {mark}\n")


def python_line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first - 1 + line_with("".join(lines), text)
