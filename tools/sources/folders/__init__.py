"""Folders of images as a source, on disk or in an archive, with the files that go with the images."""
