"""Moving whole tables between servers and files, in bounded memory. Nothing here prints.

Every source, be it a server or a file, becomes `Contents`, and every destination takes one.

    download, upload         from and to a server
    opening, files           from and to a path
    safetensors/, parquet/   the formats that are read and written; `npy` is only read
    backup/                  snapshots in a bucket or a folder
"""
