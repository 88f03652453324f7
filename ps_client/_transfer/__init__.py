"""Moving whole tables between servers and files, in bounded memory. Nothing here prints.

Every source, be it a server or a file, becomes `Contents`, and every destination takes one.
"""
