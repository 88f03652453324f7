"""The files that `export` writes and `import` reads, in bounded memory. Nothing here prints.

`paths` finds the format of a path and opens it as a source, and `export` writes a source to a path.
"""
