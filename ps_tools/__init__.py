"""The `ps-inspect` command. Nothing here is for import: programs use `ps_client`.

cli/        the subcommands, and all that they print
report/     the HTML page that compares two versions of a model
analysis/   what is worked out from rows: histograms, rankings and differences
formats/    the files that `export` writes and `import` reads
mobility/   mirroring, moving and recovering a fleet
secrets     the certificates and tokens of a fleet
"""
