"""A seeded fuzzer for Stoker's own parsers. It makes all of its inputs itself.

cd tests && python -m fuzz --cases 1000000 --seed 1
"""
