"""`from_torchvision`: translates torchvision's and timm's transforms into Stoker's operations.

Steps are recognised by the names of their classes, so neither library is imported here.
"""
